"""Ordinary cuTile. Nothing here knows of kbundle."""

import cuda.tile as ct


@ct.kernel
def axpy(a, x, y, TILE: ct.Constant[int]):
    """y += a * x."""
    index = (ct.bid(0),)
    total = a * ct.load(x, index, (TILE,)) + ct.load(y, index, (TILE,))
    ct.store(y, index, total.astype(y.dtype))


@ct.kernel
def transpose(x, y, TILE: ct.Constant[int]):
    row, col = ct.bid(0), ct.bid(1)
    ct.store(y, (col, row), ct.transpose(ct.load(x, (row, col), (TILE, TILE))))
