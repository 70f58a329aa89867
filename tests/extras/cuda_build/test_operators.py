"""What only torch's own CUDA code can do, in a dry run over the stand-in libraries."""

import ctypes
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kbundle import DryRunError
from kbundle.compiler.cuda.toolkit import find_nvcc
from kbundle.dryrun import errors
from tests.extras.capture.scenarios import Group
from tests.extras.capture.test_dry_torch_tensors import is_made_up, made_up

strict = Group(gpus=2)
zeros = Group(zeros=True)


def agrees(function, *inputs):
    """On the device it gives the host's values, and with made-up inputs, their shapes."""
    expected = function(*inputs)
    there = function(*(x.cuda() for x in inputs))
    torch.testing.assert_close(there.cpu(), expected, rtol=1e-3, atol=1e-4)
    guessed = function(*(torch.empty_like(x, device="cuda") for x in inputs))
    assert (guessed.shape, guessed.dtype, is_made_up(guessed)) == (there.shape, there.dtype, True)


@strict
def test_ffts_and_solvers_give_small_values_and_any_shape():
    a = torch.randn(6, 6) + 6 * torch.eye(6)
    for function in (
        torch.fft.rfft2,
        lambda x: torch.fft.irfft(torch.fft.fft(x)),
        torch.linalg.inv,
        torch.linalg.svdvals,
        torch.linalg.det,
        lambda x: torch.linalg.solve(x, x[0]),
        lambda x: torch.linalg.cholesky(x @ x.T),
        lambda x: torch.linalg.eigh(x @ x.T)[0],
        lambda x: torch.linalg.qr(x)[1],
    ):
        agrees(function, a)
    assert torch.fft.rfft(made_up(1024, 1024)).shape == (1024, 513)
    assert torch.linalg.svd(made_up(2048, 1024), full_matrices=False).U.shape == (2048, 1024)


@strict
def test_layers_that_cudnn_runs_give_small_values():
    for layer, x in (
        (nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), torch.randn(2, 3, 8, 8)),
        (nn.LSTM(5, 6, 2, bidirectional=True, proj_size=3), torch.randn(4, 2, 5)),
        (nn.GRU(5, 6, batch_first=True, bias=False), torch.randn(4, 2, 5)),
    ):
        agrees(lambda x, layer=layer: layer.to(x.device)(x)[0], x)
        layer(x.cuda())[0].sum().backward()
        assert all(parameter.grad.is_cuda for parameter in layer.parameters())


@strict
def test_numbers_promote_as_they_do_on_the_host():
    for dtype in (torch.bool, torch.uint8, torch.int32, torch.half, torch.double, torch.cfloat):
        for x in (torch.ones(3, dtype=dtype), torch.ones((), dtype=dtype)):
            for number in (True, 3, 300, 0.1, 2j):
                if dtype is not torch.half or number != 2j:
                    agrees(lambda x, number=number: x * number, x)
                    agrees(lambda x, number=number: x / number + number, x)
    agrees(lambda x: torch.where(x > 0, 2, 0.5) + torch.where(x > 0, x, 1), torch.randn(4))
    agrees(lambda x: 7 - x % 3 // 2 & 6, torch.arange(9))
    agrees(
        lambda x: 2**x + torch.bucketize(0.5, x) + x.outer(x) @ x.cummax(0)[0], torch.arange(4.0)
    )


@strict
def test_an_operator_that_calls_others_is_computed_once():
    mixed = [torch.ones(2, device="cuda"), torch.ones(2, 2, device="cuda").t().double()]
    torch._foreach_add_(mixed, 1)
    assert [x.sum().item() for x in mixed] == [4, 8]
    counts = torch.zeros(2, device="cuda")
    counts.index_put_((torch.tensor([1, 1], device="cuda"),), counts + 1, accumulate=True)
    assert counts.tolist() == [0, 2]


@strict
def test_memory_that_is_used_again_does_not_keep_its_values():
    address = torch.ones(64, device="cuda").data_ptr()
    again = made_up(64)
    assert again.data_ptr() == address
    assert is_made_up(again)
    grown = torch.arange(3, device="cuda").resize_(1000)
    assert grown[:4].tolist() == [0, 1, 2, 0]
    assert is_made_up(made_up(3).resize_(1000))


@strict
def test_only_the_elements_that_are_written_turn_real():
    (x := made_up(4)).as_strided((2, 2), (1, 1)).zero_()
    assert list(map(is_made_up, x)) == [False, False, False, True]
    packed = torch.cat([made_up(1), torch.ones(1, device="cuda")])
    assert (is_made_up(packed[0]), packed[1].item()) == (True, 1)
    with pytest.raises(DryRunError, match="share_memory_"):
        packed.cpu().share_memory_()


@strict
def test_float8_generators_and_dlpack():
    a = torch.zeros(32, 64, device="cuda").to(torch.float8_e4m3fn)
    one, out = torch.ones((), device="cuda"), made_up(32, 32, dtype=torch.bfloat16)
    assert torch._scaled_mm(a, a.t(), one, one, out_dtype=out.dtype, out=out) is out
    assert len(torch.cuda.get_rng_state()) == 16
    x = torch.arange(4, device="cuda")
    shared = torch.from_dlpack(x[1:])
    shared += 1
    assert (shared.device, x.tolist()) == (x.device, [0, 2, 3, 4])
    shared[0] = made_up(1, dtype=torch.int64)[0]
    assert [is_made_up(element) for element in x] == [False, True, False, False]


@strict
def test_attention_is_chosen_by_torch_and_trains_on_every_backend():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    q = made_up(2, 4, 128, 64, dtype=torch.bfloat16).requires_grad_()
    for name, backend in {
        "Cudnn": SDPBackend.CUDNN_ATTENTION,
        "Flash": SDPBackend.FLASH_ATTENTION,
        "Efficient": SDPBackend.EFFICIENT_ATTENTION,
    }.items():
        with sdpa_kernel(backend):
            out = F.scaled_dot_product_attention(q, q, q, is_causal=True)
        assert name in out.grad_fn.name()
        assert torch.autograd.grad(out.sum(), q)[0].shape == q.shape


@strict
def test_a_second_gpu_has_its_own_tensors_and_there_is_no_third():
    x = torch.arange(3.0, device="cuda:1", requires_grad=True)
    (x.to(0) * 2).sum().backward()
    assert (x.grad.device.index, x.grad.tolist()) == (1, [2, 2, 2])
    with pytest.raises(RuntimeError, match="same device"):
        x + x.to(0)
    with pytest.raises(RuntimeError, match="`gpus`"):
        torch.ones(1, device="cuda:2")
    model = nn.DataParallel(nn.Linear(3, 1).cuda())
    model(torch.ones(4, 3, device="cuda")).sum().backward()
    assert model.module.bias.grad.tolist() == [4]


@strict
def test_a_graph_makes_up_what_it_writes_each_time_that_it_is_replayed():
    counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counter += 1
    assert counter.zero_().item() == 0
    graph.replay()
    assert is_made_up(counter)


@strict
def test_any_operator_can_be_overridden_and_given_back():
    ran, x = [], torch.ones(2, 2, device="cuda")
    library = torch.library.Library("aten", "IMPL")
    for name in ("square", "neg", "rms_norm"):
        library.impl(name, lambda x, *_, name=name: ran.append(name) or x + 1, "CUDA")
    assert (x.square() + x.neg() + F.rms_norm(x, [2])).tolist() == [[6, 6]] * 2
    assert ran == ["square", "neg", "rms_norm"]
    del library
    assert x.neg().tolist() == [[-1, -1]] * 2


@strict
def test_sparse_tensors_and_the_profiler_do_not_crash():
    with torch.profiler.profile():
        dense = torch.eye(4, device="cuda")
    assert dense.to_sparse().coalesce().indices().shape == (2, 4)
    assert (dense.to_sparse_csr() @ dense).shape == (4, 4)


@strict
def test_an_entry_point_with_no_body_fails_by_name_at_the_programs_line():
    heard = []
    errors.listeners.append(heard.append)
    with pytest.raises(RuntimeError, match=r"test_operators.py:\d+: .* cudaDeviceReset"):
        torch.cuda.check_error(ctypes.CDLL(None).cudaDeviceReset())
    table = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuGetExportTable(ctypes.byref(table), bytes(16)) == 801
    errors.listeners.clear()
    assert ([type(error) for error in heard], table.value) == ([DryRunError] * 2, None)


EXTENSION = """
struct Pair { float *first; };
__global__ void scale(const float *x, float *y, Pair more, float **table) { *y = *x; }

extern "C" int launch(const float *x, float *y, float *more, float **table) {
    scale<<<1, 32>>>(x, y, {more}, table);
    return cudaGetLastError();
}

extern "C" int fetch(float *to, const float *x) { return cudaMemcpy(to, x, 4, cudaMemcpyDefault); }
"""


def built(runtime):
    flags = ["-shared", "-Xcompiler=-fPIC", "-arch=sm_90", f"-cudart={runtime}"]
    subprocess.run([find_nvcc().path, *flags, "extension.cu", "-o", f"{runtime}.so"], check=True)
    return ctypes.CDLL(f"./{runtime}.so")


@pytest.mark.skipif(find_nvcc() is None, reason="needs nvcc")
@strict
def test_an_extension_makes_up_just_what_it_may_write():
    Path("extension.cu").write_text(EXTENSION)
    extension, with_its_own_runtime = built("none"), built("static")
    x, y, more, listed, other = tensors = [torch.ones(1, device="cuda") for _ in range(5)]
    table = torch.tensor([listed.data_ptr()], device="cuda")
    assert not extension.launch(*(ctypes.c_void_p(t.data_ptr()) for t in (x, y, more, table)))
    assert list(map(is_made_up, tensors)) == [False, True, True, True, False]
    value = ctypes.c_float(7)
    assert extension.fetch(ctypes.byref(value), ctypes.c_void_p(y.data_ptr()))
    assert value.value == 7
    assert not extension.fetch(ctypes.byref(value), ctypes.c_void_p(other.data_ptr()))
    assert value.value == 1
    errors.listeners.append((heard := []).append)
    assert with_its_own_runtime.launch(None, None, None, None)
    assert "static.so, which has NVIDIA's own CUDA runtime inside" in str(heard[0])


@zeros
def test_the_lines_that_are_given_zeros_are_heard_of():
    lines = []
    errors.zero_listeners.append(lines.append)
    (read := lambda: made_up(4, dtype=torch.int64).bincount().tolist())()
    assert lines == [f"{__file__}:{read.__code__.co_firstlineno}"]


@zeros
def test_a_compiler_is_never_given_zeros():
    x = made_up()

    def backend(graph, inputs):
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            x.item()

    with pytest.raises(Exception, match="whatever `readback` says"):
        torch.compile(lambda x: x + 1, backend=backend)(x)


@zeros
def test_other_allocators_settings_work():
    torch.cuda.memory._set_allocator_settings("expandable_segments:True")
    assert (made_up(1 << 28) + 1).is_cuda
    assert torch.arange(3, device="cuda").tolist() == [0, 1, 2]
    torch.cuda.empty_cache()
