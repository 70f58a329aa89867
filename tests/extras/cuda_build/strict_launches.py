"""Logs all that the strict double sees of each launch, in terms that hold in another process.

Addresses differ from run to run, so each is logged as a place in a tensor. A tensor is known by
its size and by its rank, in the order of allocation, among those on its GPU that kernels got.
"""

import atexit
import pickle
from typing import NamedTuple

from kbundle.binaries.cubin import Cubin

_MICROSECONDS = 50_000
"""What every kernel takes. A benchmark is then short, and its first config wins."""


class Address(NamedTuple):
    device: int
    tensor: int
    size: int
    offset: int


class StrictLaunch(NamedTuple):
    name: str
    code: str
    device: int
    stream: int
    """Streams are numbered in the order of their first launches."""
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared: int
    cluster: tuple[int, int, int] | None
    cooperative: bool
    dependent: bool
    from_graph: bool
    arguments: list[list[bytes | Address]]
    """The bytes of each of the cubin's own parameters, in words of up to eight."""


_AS_THEY_ARE = {*StrictLaunch._fields} - {"name", "code", "stream", "arguments"}


def watch(log):
    """Starts when torch starts CUDA, and writes `log` as the process ends."""
    import torch

    from tests.double import Double

    seen = []

    def note(launch):
        counts = torch.cuda.memory_stats_as_nested_dict(launch.device)["allocation"]["all"]
        seen.append((launch, counts["allocated"]))
        return _MICROSECONDS

    def write():
        traces = torch.cuda.memory._snapshot()["device_traces"]
        allocations = [[event for event in trace if event["action"] == "alloc"] for trace in traces]
        log.write_bytes(pickle.dumps(_portable(seen, allocations)))

    def start():
        torch.cuda.memory._record_memory_history(context=None, stacks="python")
        Double.attach().on_launch = note
        atexit.register(write)

    torch.cuda._lazy_call(start)


def _portable(seen, allocations):
    """`seen` has each launch, with the number of allocations that its device had made by then."""

    def words(argument, device, count):
        for start in range(0, len(argument), 8):
            word = argument[start : start + 8]
            for number, allocation in reversed([*enumerate(allocations[device][:count])]):
                offset = int.from_bytes(word, "little") - allocation["addr"]
                if 0 <= offset < allocation["size"]:
                    word = Address(device, number, allocation["size"], offset)
                    break
            yield word

    arguments = [
        [[*words(argument, launch.device, count)] for argument in launch.arguments]
        for launch, count in seen
    ]
    every_word = (word for given in arguments for argument in given for word in argument)
    tensors = {word[:2] for word in every_word if isinstance(word, Address)}
    streams = [*dict.fromkeys(launch.stream for launch, _ in seen)]

    def ranked(word):
        if not isinstance(word, Address):
            return word
        return word._replace(tensor=sum(d == word.device and n < word.tensor for d, n in tensors))

    return [
        StrictLaunch(
            name=launch.function,
            code=Cubin(launch.cubin).function(launch.function, ()).code,
            stream=streams.index(launch.stream),
            arguments=[[*map(ranked, argument)] for argument in given],
            **{name: getattr(launch, name) for name in _AS_THEY_ARE},
        )
        for (launch, _), given in zip(seen, arguments, strict=True)
    ]
