"""Saves what a program computed, if its command line names a file for that.

A workload is given no file, so a dry run never reads a made-up value.
"""

import json
import sys
from pathlib import Path

import numpy as np

IN_PRODUCTION = len(sys.argv) > 1
"""Whether this is a run whose outputs are compared, and not a replay."""


def save(outputs, **facts):
    """Write the tensors to the named file, and the facts beside it as JSON."""
    if IN_PRODUCTION:
        arrays = {name: x.detach().float().cpu().numpy() for name, x in outputs.items()}
        np.savez(sys.argv[1], **arrays)
        Path(sys.argv[1]).with_suffix(".json").write_text(json.dumps(facts))
