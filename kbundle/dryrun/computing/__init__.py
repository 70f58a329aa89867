"""Computes a small launch of a Triton kernel, by interpreting its IR with NumPy.

Nothing here needs torch or Triton. Every value says which of its elements are made up, and every
access is checked against the storage that its pointer came from. A launch that cannot be finished
raises `NotComputable` and leaves memory as it was.
"""
