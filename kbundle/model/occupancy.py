"""How many blocks an SM holds at once, by the figures in cuda_occupancy.h and arch_traits.h."""

from kbundle.model.code import Function

_WARP = 32
_BLOCKS = {75: 16, 86: 16, 87: 16, 88: 16, 89: 24, 101: 24, 107: 16, 110: 24, 120: 24, 121: 24}
_THREADS = {75: 1024, 107: 1024} | dict.fromkeys([86, 87, 88, 89, 101, 110, 120, 121], 1536)
# An unknown capability gets the most that any has, and the driver has the last word.
_MOST_BLOCKS, _MOST_THREADS = 32, 2048


def threads_per_sm(sm: int) -> int:
    return _THREADS.get(sm, _MOST_THREADS)


def most_blocks_per_sm(sm: int) -> int:
    return _BLOCKS.get(sm, _MOST_BLOCKS)


def blocks_per_sm(sm: int, max_shared: int, function: Function, threads: int, shared: int) -> int:
    """Return how many blocks fit on an SM. Each has `shared` bytes of dynamic shared memory."""
    reserved, unit = (1024, 128) if sm >= 80 else (0, 256)
    needed = _rounded_up(max(shared + function.static_shared + reserved, 1), unit)
    return min(
        most_blocks_per_sm(sm),
        min(threads_per_sm(sm), function.threads_that_fit) // _rounded_up(threads, _WARP),
        (max_shared + reserved) // needed,
    )


def _rounded_up(value: int, step: int) -> int:
    return -(-value // step) * step
