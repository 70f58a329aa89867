"""However a kernel or a copy changes memory, the value from before it never reads as real."""

import ctypes
import gc
import io
import struct
import tracemalloc

import numpy
import pytest
import torch

from kbundle import DryRunError
from kbundle.dryrun import errors
from tests.extras.capture.scenarios import Group
from tests.extras.capture.test_dry_torch_tensors import is_made_up

strict = Group()
zeros = Group(zeros=True)

SOURCE = """
    struct Job { int size; long *out; };
    __global__ void by_integer(unsigned long out) { *(long *)out = 2; }
    __global__ void by_struct(Job job) { *job.out = 2; }
    __global__ void by_pointer(long *out) { *out = 2; }
    __global__ void by_table(long *const *table) { *table[0] = 2; }
    __global__ void by_mutable_table(long **table) { *table[0] = 2; }
    __global__ void only_read(const long *in) {}
"""
SYMBOLS = {
    "by_integer": "_Z10by_integerm",
    "by_struct": "_Z9by_struct3Job",
    "by_pointer": "_Z10by_pointerPl",
    "by_table": "_Z8by_tablePKPl",
    "by_mutable_table": "_Z16by_mutable_tablePPl",
    "only_read": "_Z9only_readPKl",
}
_module = ctypes.c_void_p()


def launch(name, argument, *, by_runtime=False):
    """Launch one of those kernels as an extension would, and give the status."""
    cuda, function = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    if not _module:
        assert cuda.cuModuleLoadData(ctypes.byref(_module), cubin()) == 0
    assert cuda.cuModuleGetFunction(ctypes.byref(function), _module, SYMBOLS[name].encode()) == 0
    if isinstance(argument, torch.Tensor):
        argument = struct.pack("Q", argument.data_ptr())
    arguments = (ctypes.c_char_p * 1)(argument)
    if by_runtime:
        return ctypes.CDLL("libcudart.so.13").cudaLaunchKernelExC(None, function, arguments)
    return cuda.cuLaunchKernel(function, *[1] * 6, 0, None, arguments, None)


def cubin():
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(SOURCE.encode(), b"kernels.cu", 0, [], [])
    nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=sm_90"])
    nvrtc.nvrtcGetCUBIN(program, image := b" " * nvrtc.nvrtcGetCUBINSize(program)[1])
    return image


def ones(size=4):
    return torch.ones(size, dtype=torch.int64, device="cuda")


def made_up(size=4):
    return torch.empty(size, dtype=torch.int64, device="cuda")


@strict
def test_a_kernel_writes_to_pinned_memory():
    # This comes first, while no made-up value has reached the host.
    written, read = torch.ones(4).pin_memory(), torch.ones(4).pin_memory()
    registered, listed = torch.ones(1024), torch.ones(4, pin_memory=True)
    cudart = torch.cuda.cudart()
    cudart.cudaHostRegister(registered.data_ptr(), registered.nbytes, 0)
    assert launch("by_pointer", written[2:]) == launch("by_pointer", registered) == 0
    table = torch.tensor([listed.data_ptr()], device="cuda")
    assert launch("by_table", table) == launch("only_read", read) == 0
    cudart.cudaHostUnregister(registered.data_ptr())
    assert all(map(is_made_up, [written, written + 1, written.cuda(), registered, listed]))
    assert read.tolist() == written.fill_(1).tolist() == [1] * 4
    address = listed.data_ptr()
    del listed
    gc.collect()
    later = {x.data_ptr(): x for x in [torch.ones(4).pin_memory() for _ in range(8)]}
    launch("only_read", read)
    assert later[address].tolist() == [1] * 4


@strict
def test_a_write_to_pinned_memory_that_cannot_be_guarded_is_refused():
    owned_by_c = ctypes.c_void_p()
    assert ctypes.CDLL(None).cudaMallocHost(ctypes.byref(owned_by_c), ctypes.c_size_t(64)) == 0
    pinned, heard = torch.ones(4).pin_memory(), []
    view = pinned.numpy()
    errors.listeners.append(heard.append)
    assert launch("only_read", pinned) == launch("only_read", bytes(owned_by_c)) == 0
    assert view.tolist() == [1] * 4
    assert launch("by_pointer", pinned) == launch("by_pointer", bytes(owned_by_c)) == 801
    errors.listeners.clear()
    assert ["NumPy" in str(error) for error in heard] == [True, False]


@strict
def test_a_kernel_writes_through_an_integer_or_a_struct():
    first, second, other = ones(), ones(), ones()
    launch("by_integer", first)
    launch("by_struct", struct.pack("iQ", 4, second.data_ptr()))
    assert [is_made_up(x) for x in (first, second, other)] == [True, True, False]


def partly_filled(address, size=8):
    (table := made_up(size))[0] = address
    return table


def large(address, size):
    (table := torch.zeros(size, dtype=torch.int64))[-1] = address
    return table.cuda()


def copied_by_an_extension(address):
    table, size = made_up(1), ctypes.c_size_t(8)
    ctypes.CDLL(None).cudaMemcpy(
        ctypes.c_void_p(table.data_ptr()), struct.pack("Q", address), size, 1
    )
    return table


TABLES = {
    "partly filled": partly_filled,
    "in a large workspace": lambda address: partly_filled(address, 1 << 24),
    "large": lambda address: large(address, 1 << 16),
    "too large to be real": lambda address: large(address, 1 << 21),
    "filled": lambda address: torch.full((1 << 21,), address, device="cuda"),
    "with made-up offsets": lambda address: made_up() * 8 + address,
    "made up on the host": lambda address: (made_up().cpu() + address).cuda(),
    "a column": lambda address: torch.tensor([[0, 0], [0, address]])[:, 1].cuda(),
    "of bytes": lambda address: torch.tensor([address]).view(torch.uint8).cuda(),
    "pinned": lambda address: torch.tensor([address]).pin_memory(),
    "copied by an extension": copied_by_an_extension,
}


@strict
def test_a_kernel_writes_through_any_table_each_time_that_it_runs():
    cu_seqlens = torch.tensor([0, 2, 5], device="cuda")
    for kind, table_of in TABLES.items():
        for kernel in ("by_table", "by_mutable_table"):
            table = table_of((target := ones())[1:].data_ptr())
            for _ in range(2):
                assert target.fill_(1).tolist() == [1] * 4
                assert launch(kernel, table) == launch("only_read", cu_seqlens) == 0
                assert is_made_up(target), (kind, kernel)
    assert cu_seqlens.tolist() == [0, 2, 5]


@strict
def test_a_kernel_writes_through_a_table_of_tables():
    inner = torch.tensor([(target := ones()).data_ptr()], device="cuda")
    launch("by_table", torch.tensor([inner.data_ptr()], device="cuda"))
    assert is_made_up(target)


@strict
def test_a_graph_writes_through_what_its_table_holds_at_each_replay():
    table, staged, graph = (
        made_up(1),
        torch.zeros(1, dtype=torch.int64).pin_memory(),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        launch("by_table", table.copy_(staged, non_blocking=True))
    staged[0] = (target := ones()).data_ptr()
    graph.replay()
    assert is_made_up(target)


def shared_tensors():
    """Host tensors, each with something else that reads its memory."""
    array, tensor = numpy.ones(4, numpy.int64), torch.ones(4, dtype=torch.int64)
    yield (own := tensor.clone()), own.numpy()[1:]
    yield (own := tensor.clone()), numpy.asarray(own[:2])
    yield (own := tensor.clone()), numpy.from_dlpack(own)
    yield torch.from_numpy(own := array.copy()), own
    yield torch.as_tensor(own := array.copy()), own
    yield torch.from_dlpack(own := array.copy()), own
    yield torch.frombuffer(own := bytearray(array), dtype=torch.int64), own
    yield (own := tensor.pin_memory()), own.numpy()
    yield tensor.clone().share_memory_(), []


@strict
def test_a_made_up_value_is_not_written_where_numpy_would_read_it():
    for tensor, _reader in shared_tensors():
        assert tensor.copy_(ones() + 1).tolist() == [2] * 4
        for write in (tensor.copy_, lambda x, to=tensor: to.add_(x.cpu())):
            with pytest.raises(DryRunError, match=r"test_stale_values.py:\d+: a NumPy array"):
                write(made_up())


@strict
def test_memory_that_nobody_else_reads_takes_a_made_up_value():
    from safetensors.torch import load_file, save_file

    torch.save(viewed := torch.ones(4), "saved.pt"), save_file({"x": viewed}, "saved.safetensors")
    assert viewed.numpy().sum() == 4
    with open("saved.pt", "rb") as file:
        loaded = [torch.load(io.BytesIO(file.read())), torch.load("saved.pt", mmap=True)]
    for tensor in (viewed, viewed.pin_memory(), *loaded, load_file("saved.safetensors")["x"]):
        assert is_made_up(tensor.copy_(made_up()))


@strict
def test_a_kernel_of_the_driver_that_the_runtime_launches_makes_up_only_its_arguments():
    written, other = ones(), ones()
    assert launch("by_pointer", written, by_runtime=True) == 0
    assert (is_made_up(written), is_made_up(other)) == (True, False)


@zeros
def test_an_operand_keeps_the_values_that_a_computed_launch_would_see():
    launch("by_pointer", indices := ones())
    assert (indices + 2).tolist() == torch.cat([indices, ones()])[:4].add(2).tolist() == [2] * 4
    assert [*(ctypes.c_int64 * 4).from_address(indices.data_ptr())] == [1] * 4
    assert indices.add_(3).tolist() == [3] * 4


@zeros
def test_numpy_reads_zeros_and_the_line_is_listed():
    errors.zero_listeners.append((lines := []).append)
    for tensor, reader in shared_tensors():
        lines.clear()
        tensor.copy_(made_up())
        assert not any(reader)
        assert [line.partition(":")[0] for line in lines] == [__file__]
    view = (large := torch.ones(1 << 21)).numpy()
    large[1:] = made_up((1 << 21) - 1)
    assert view.sum() == 1


TRITON = """
    import torch, triton, triton.language as tl

    @triton.jit
    def store(address, length):
        tl.store(address.to(tl.pointer_type(tl.int64)), tl.load(length))

    @triton.jit
    def copy(out, length):
        tl.store(out, tl.load(length))

    length = torch.tensor([5], device="cuda")
    there, pinned = torch.ones_like(length), torch.ones(1, dtype=torch.int64).pin_memory()
    # The first grid is too large to be computed.
    for programs, stored in ((1 << 20, 0), (1, 5)):
        store[(programs,)](there.data_ptr(), length)
        copy[(programs,)](pinned, length)
        assert (there.item(), pinned.item(), length.item()) == (stored, stored, 5)
"""


def test_a_triton_kernel_writes_through_an_integer_and_to_pinned_memory(program):
    program.capture({"main.py": TRITON}, workload='readback = "zeros"')
    assert program.json("replay")["candidates"] == 2


@strict
def test_gathering_batches_on_the_host_costs_only_each_batch():
    batch, rows = torch.empty(16, 256, device="cuda"), torch.arange(16)
    out, scattered = torch.ones(1 << 14, 256), torch.ones(1 << 14, 256)
    out[:16] = scattered[rows] = batch.cpu()
    tracemalloc.start()
    for start in range(16, 160, 16):
        out[start : start + 16] = scattered[rows + start] = batch.cpu()
    _, most_allocated = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert most_allocated < out.nbytes // 16
    assert is_made_up(out[159])
    assert out[160:].sum() == out[160:].numel()
    assert ctypes.c_float.from_address(scattered[-1].data_ptr()).value == 1, "It was all zeroed."
