"""The options whose default Triton takes from the environment, as they are when none is set.

A captured call records any other value, and a worker passes these for the rest, so the environment
of neither machine is assumed of the other.
"""

PINNED_OPTIONS = {"debug": False, "enable_fp_fusion": True, "ptx_options": None}
