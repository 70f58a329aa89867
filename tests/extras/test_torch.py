"""torch's tensors, with a build of torch that needs no GPU.

The CUDA tensors are real `torch.Tensor`s on `cuda:N`, over the double's memory: torch imports them
from a DLPack capsule that names that device. Only torch's lazy CUDA start and its record of the
current stream are stood in for.
"""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import kbundle
from tests.double import A100, H100
from tests.extras.tensors import tensor_over
from tests.runtime import probes


@pytest.fixture
def kernels(shared_folder, double):
    return kbundle.load(probes.shipped(shared_folder) / "probes.kbundle")


@pytest.fixture
def current_stream(monkeypatch):
    """torch's current stream on each device."""
    streams = {0: 0, 1: 0}
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", streams.__getitem__, raising=False)
    return streams


@pytest.fixture
def cuda(monkeypatch, current_stream):
    """Makes a CUDA tensor of 64 elements. `view` comes first: this build cannot slice one."""
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)

    def make(dtype=torch.float32, view=lambda whole: whole, device=0):
        tensor = tensor_over(kbundle.empty(64, dtype, device=device), dtype, view)
        assert tensor.device == torch.device("cuda", device)
        return tensor

    return make


def test_tensors_and_parameters_arrive_as_their_addresses(kernels, cuda, double):
    tensors = [cuda(), cuda(view=lambda x: x[3:]), torch.nn.Parameter(cuda()), cuda()]
    tensors[-1].requires_grad_()
    for x in tensors * 2:
        kernels["scale"](x, 1.0, 8)
    assert [launch.integer(0) for launch in double.launches] == [x.data_ptr() for x in tensors] * 2


def test_type_shape_and_alignment_choose_the_candidate_at_every_call(kernels, cuda, double):
    for _ in range(2):
        kernels["scale"](cuda(), 1.0, 8)
        kernels["scale"](cuda(torch.int32), 1.0, 8)
        kernels["row"](cuda(view=lambda x: x.view(2, 32)))
        kernels["row"](cuda(view=lambda x: x.view(1, 64)))
        kernels["vector"](cuda())
        kernels["vector"](cuda(view=lambda x: x[1:]))
    starts = ["scaleIf", "scaleIi", "rowILi32", "rowILi128", "vectorILb1", "vectorILb0"] * 2
    for launch, start in zip(double.launches, starts, strict=True):
        assert start in launch.function


def test_half_and_bfloat16_tensors_are_told_apart(kernels, cuda):
    f16, bf16 = cuda(torch.float16), cuda(torch.bfloat16)
    kernels["halves"](f16, bf16)
    with pytest.raises(kbundle.ArgumentError, match="'f16' holds bfloat16"):
        kernels["halves"](bf16, f16)


def test_a_bad_tensor_is_refused_by_name_even_after_a_good_one(kernels, cuda, double):
    strided = cuda(view=lambda x: x[::2])
    kernels["pointers"](cuda(), None, strided)
    for bad, cause in [
        (strided, "is a strided view"),
        (cuda(torch.float64), "holds float64"),
        (torch.zeros(64), "is a tensor on cpu"),
        (torch.zeros(64).to_sparse(), "is a sparse tensor"),
        (torch.zeros(64, device="meta"), "is a placeholder"),
    ]:
        with pytest.raises(kbundle.ArgumentError, match=f"'x' {cause}"):
            kernels["pointers"](bad, None, strided)
    assert len(double.launches) == 1


def test_the_default_stream_is_torchs_current_one_at_each_call(
    kernels, cuda, current_stream, double
):
    x, side, given = cuda(), probes.new_stream(), probes.new_stream()
    for current_stream[0] in (side, 0, side):
        kernels["amplify"](x)
    kernels["amplify"](x, stream=given)
    launch = kernels["amplify"].prepare(x)
    current_stream[0] = 0
    launch()
    assert [launch.stream for launch in double.launches] == [side, 0, side, given, side]


def test_a_launch_goes_to_its_tensors_gpu_and_that_gpus_stream(
    kernels, cuda, current_stream, double
):
    double.reset([H100, A100])
    probes.use_gpu(1)
    current_stream[1] = probes.new_stream()
    probes.use_gpu(0)
    first, second = cuda(device=0), cuda(device=1)
    for x in [first, second] * 2:
        kernels["amplify"](x)
    seen = [(launch.device, launch.stream) for launch in double.launches]
    assert seen == [(0, 0), (1, current_stream[1])] * 2


def test_a_prepared_launch_keeps_its_tensor_and_takes_another(kernels, cuda, double):
    launch, other = kernels["amplify"].prepare(cuda()), cuda()
    assert double.allocated == 512
    launch.update(x=other)
    launch()
    assert (double.allocated, double.launches[0].integer(0)) == (256, other.data_ptr())


def test_eviction_leaves_a_capture_of_torchs_current_stream_alone(
    kernels, cuda, current_stream, double
):
    x, current_stream[0] = cuda(), probes.new_stream()
    kernels["bare"](0, grid=1, block=1)
    with probes.capture(current_stream[0]) as replay:
        kernels["amplify"](x)
        assert kernels.clear() == 2
    replay()
    assert [launch.from_graph for launch in double.launches] == [False, True]


def test_a_dry_run_refuses_a_cuda_tensor_even_after_launching_it(kernels, cuda):
    kernels["amplify"](x := cuda())
    with kbundle.dry_run("h100"), pytest.raises(kbundle.DryRunError, match="--on-device"):
        kernels["amplify"](x)


@pytest.mark.parametrize("fake", [False, True])
def test_meta_and_fake_tensors_choose_in_a_dry_run_as_real_ones_would(kernels, double, fake):
    with FakeTensorMode() if fake else torch.device("meta"):
        x = torch.empty(4, 128)
        rows, shifted, transposed = x[:2], x[0, 1:], x.T
    with kbundle.dry_run("h100"), kbundle.record() as launched:
        for _ in range(2):
            kernels["row"](rows)
            kernels["vector"](x)
            kernels["vector"](shifted)
        with pytest.raises(kbundle.ArgumentError, match="strided view"):
            kernels["vector"](transposed)
        with pytest.raises(kbundle.ArgumentError, match="on cpu"):
            kernels["vector"](torch.empty(4, 128))
    expected = [("row", {"THREADS": 128}), ("vector", {"WIDE": True}), ("vector", {"WIDE": False})]
    assert launched.hashes == {kbundle.Candidate(*candidate).hash for candidate in expected}
    assert not double.calls


def test_a_meta_tensor_warms_a_real_gpu(kernels, cuda):
    kernels["scale"].warm(torch.empty(64, device="meta"), 1.0, 64)
    assert kernels["scale"].resolve(cuda(), 1.0, 64).hash in kernels


def test_a_scalar_tensor_for_a_number_gets_advice_that_works(kernels, double):
    x, n = kbundle.empty(64), torch.tensor(64)
    with pytest.raises(
        kbundle.ArgumentError, match=r"'n' is a scalar tensor.*pass its `.item\(\)`"
    ):
        kernels["scale"](x, 1.0, n)
    kernels["scale"](x, 1.0, n.item())
    assert double.launches[0].integer(2) == 64
