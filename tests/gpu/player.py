"""Computes the launches of a rehearsal. Import this only once torch has started CUDA.

A Triton kernel is played by interpreting the IR of the very cubin that the double was given, on
the arguments and the grid that it was given. So Inductor's kernels, generic code and a CUDA
graph's replay all compute, and wrongly packed arguments give wrong results. The interpreter is the
dry run's, but here every result counts as real, however a GPU might round it.
"""

import ctypes
import math
import os
import re
import struct
import traceback
from functools import cache

import numpy as np
import torch

from kbundle.dryrun.computing import interpreter
from kbundle.dryrun.computing.memory import Memory, Storage
from kbundle.dryrun.computing.values import Value
from kbundle.dryrun.libraries import core
from kbundle.dryrun.validity import Validity
from kbundle.dryrun.values import blocks
from tests.double import Double

FAULTS = {
    "zeros": np.zeros_like,
    "too large": lambda data: (data * 1.125).astype(data.dtype),
    "stale": None,
}
"""What a broken kernel does to the values that it stores. A stale one stores nothing."""
_LIBDEVICE = {"erf": np.vectorize(math.erf), "exp": np.exp, "rsqrt": lambda x: 1 / np.sqrt(x)}
_LOCATION = re.compile(r"^#loc.*| loc\((?:[^()]|\([^()]*\))*\)", re.MULTILINE)
_MICROSECONDS = 50_000
"""What a kernel takes, so that a benchmark launches it only a few times."""


def install(ir_path, broken=None, fault=None):
    """Play every launch. Kernels whose names hold `broken` get that one of `FAULTS`."""

    def memory_for(name):
        return _Memory(FAULTS[fault] if broken is not None and broken in name else np.asarray)

    def play_triton(launch):
        text = ir_path(launch.cubin).read_text()
        if launch.function == "spin":
            return _spin(launch, text, memory_for("spin"))
        program = _program(text)
        # Triton adds pointers to scratch memory, which its IR does not have.
        given = zip(program.parameters, launch.arguments, strict=False)
        arguments = [_number(kind, data) for kind, data in given]
        program.run(launch.grid, arguments, memory_for(launch.function))
        return _MICROSECONDS

    def play_extension(kernel, arguments):
        if "axpy_kernel" in (name := kernel.contents.name.decode()):
            _axpy(arguments, memory_for(name))

    interpreter.BUDGET = 1 << 40
    Double.attach().on_launch = _or_exit(play_triton)
    # The stand-in for the CUDA runtime passes no launch on to the driver.
    core.set_hooks(launch=_or_exit(play_extension))


class _Memory(Memory):
    def __init__(self, change):
        super().__init__(_storage_at)
        self._change = change

    def load(self, *args):
        return Value(super().load(*args).data)

    def store(self, element, pointer, value, mask=None):
        if self._change:
            super().store(element, pointer, Value(self._change(value.data)), mask)


def _storage_at(address, _writing):
    """A CUDA graph also uses memory that no tensor owns, which only torch's allocator knows."""
    if block := blocks.find(address) or _track_argument(address):
        return Storage(block.address, block.size, blocks.content(block.address, block.size), block)
    for segment in torch.cuda.memory_snapshot():
        for part in segment["blocks"]:
            start, size = part["address"], part["size"]
            if start <= address < start + size:
                return Storage(start, size, blocks.content(start, size), Validity(size, real=True))
    return None


def _track_argument(address):
    """Inductor allocates past the dispatcher, so torch's operators know nothing of its buffers."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_qualname == "CachingAutotuner.run":
            for argument in filter(torch.is_tensor, frame.f_locals["args"]):
                storage = argument.untyped_storage()
                holds = 0 <= address - storage.data_ptr() < storage.nbytes()
                if holds and blocks.is_worth_tracking(storage):
                    return blocks.add(storage, on_host=False)
    return None


@cache
def _program(text):
    program = interpreter.Program(_LOCATION.sub("", text))
    for operation, (cost, _) in program.steps.items():
        if operation.name == "tt.extern_elementwise":
            (name,) = re.findall(r'symbol = "__nv_(\w+?)f"', operation.text)
            program.steps[operation] = cost, _on_values(_LIBDEVICE[name])
    return program


def _on_values(function):
    return lambda value: Value(function(value.data).astype(value.data.dtype))


def _number(kind, data):
    if kind.is_float:
        return struct.unpack({"f32": "f", "f64": "d"}[kind.element], data)[0]
    return int.from_bytes(data, "little")


def _pointers(address, count):
    """Return the addresses of so many elements of four bytes."""
    return Value(address + 4 * np.arange(count), False, np.int64(address))


def _spin(launch, text, memory):
    """Play programs/race.py, whose loop is too long to interpret."""
    count = _pointers(launch.integer(1), 1)
    memory.store("i32", count, Value(memory.load("i32", count).data + 1))
    return max(map(int, re.findall(r"arith.constant (\d+) : i32", text))) / 100


def _axpy(arguments, memory):
    """Play programs/extension.py, whose kernel has no IR."""
    kinds = ctypes.c_int64, ctypes.c_int64, ctypes.c_float, ctypes.c_int
    x, y, factor, n = (kind.from_address(arguments[i]).value for i, kind in enumerate(kinds))
    x, y = _pointers(x, n), _pointers(y, n)
    memory.store("f32", y, Value(memory.load("f32", y).data + factor * memory.load("f32", x).data))


def _or_exit(play):
    """No exception can cross C, and a launch that was not played must not go unnoticed."""

    def played(*args):
        try:
            return play(*args)
        except Exception:
            traceback.print_exc()
            os._exit(1)

    return played
