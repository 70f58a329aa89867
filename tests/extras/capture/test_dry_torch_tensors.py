"""Where a dry run's tensors are, and which of their values it knows."""

import contextlib
import copy
import gc
import io

import pytest
import torch
import torch.nn.functional as F

from kbundle import DryRunError
from kbundle.dryrun import errors
from tests.extras.capture import scenarios
from tests.extras.capture.scenarios import Group

strict = Group()
zeros = Group(zeros=True)
CUDA = torch.device("cuda", 0)


def made_up(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda")


def is_made_up(tensor):
    try:
        tensor.tolist()
    except DryRunError:
        return True
    return False


@strict
def test_every_way_to_ask_for_cuda_gives_a_cuda_tensor():
    host = torch.ones(2)
    there = host.cuda()
    with torch.device("cuda"):
        in_context = [torch.ones(2), torch.tensor([1.0, 1.0]), torch.as_tensor(host)]
        assert torch.ones(2, device="cpu").is_cpu
    torch.set_default_device("cuda")
    by_default = [torch.ones(2), torch.tensor([1, 1])]
    assert torch.get_default_device() == CUDA
    torch.set_default_device(None)
    torch.set_default_tensor_type(torch.cuda.FloatTensor)
    by_default.append(torch.ones(2))
    torch.set_default_tensor_type(torch.FloatTensor)
    for x in (
        *in_context,
        *by_default,
        there,
        host.to("cuda"),
        host.to(0),
        host.to(device=0, dtype=torch.half, non_blocking=True),
        host.to(CUDA, torch.half, False, True),
        host.to(there),
        host.type_as(there),
        host.type(torch.cuda.HalfTensor),
        host.type("torch.cuda.LongTensor"),
        torch.cuda.FloatTensor([1, 1]),
        torch.ones(2, device=0),
        torch.ones(2, device=torch.device(0)),
        torch.ones_like(host, device="cuda:0"),
        torch.tensor([1, 1], device="cuda"),
        torch.as_tensor(host.numpy(), device="cuda"),
        torch.as_tensor(there),
        torch.ops.aten.ones([2], device=CUDA),
        there.new_ones(2),
        there.new_tensor([1, 1]),
        there.new([1, 1]),
        there.half(),
        there.to(torch.int8),
        copy.deepcopy(there),
        torch.nn.Parameter(there),
    ):
        assert (x.device, x.is_cuda, x.is_cpu, x.get_device()) == (CUDA, True, False, 0)
        assert x.tolist() == [1, 1]
    assert (host.device.type, host.is_cuda, host.get_device()) == ("cpu", False, -1)
    assert (there.type(), host.type()) == ("torch.cuda.FloatTensor", "torch.FloatTensor")
    assert repr(there) == "tensor([1., 1.], device='cuda:0')"
    assert there.to("cuda") is there.cuda() is there
    assert torch.tensor([1.0], device="cuda", requires_grad=True).is_leaf


@strict
def test_every_way_back_gives_a_host_tensor():
    there = torch.ones(2, device="cuda")
    for x in (
        there.cpu(),
        there.to("cpu"),
        there.to(torch.ones(1)),
        there.new_ones(2, device="cpu"),
        torch.ones_like(there, device="cpu"),
        torch.as_tensor(there, device="cpu"),
        torch.empty(2).copy_(there),
    ):
        assert x.is_cpu
        assert x.numpy().tolist() == [1, 1]
    assert there.to("meta").is_meta
    assert torch.empty_like(there.to("meta"), device="cuda").is_cuda


@strict
def test_mixing_devices_fails_as_it_would_on_a_gpu():
    host, there = torch.ones(2, 2), torch.ones(2, 2, device="cuda")
    for mix in (torch.add, torch.matmul, F.linear, lambda *pair: torch.cat(pair)):
        with pytest.raises(RuntimeError, match="same device"):
            mix(there, host)
    with pytest.raises(TypeError, match=r"Use Tensor\.cpu"):
        there.numpy()
    assert (there * torch.tensor(2.0)).is_cuda
    assert there[torch.tensor([0])].is_cuda


@strict
def test_addresses_are_aligned_distinct_and_follow_views():
    x = made_up(3, 5)
    address = x.data_ptr()
    assert address % 512 == 0
    assert x[1, 2:].data_ptr() == address + 28
    assert x.untyped_storage().data_ptr() == address
    assert made_up(0).data_ptr() == 0
    assert abs(made_up(3, 5).data_ptr() - address) >= 512


@strict
def test_small_values_from_the_host_stay_real():
    mask = torch.tensor([[1, 1, 0], [1, 1, 1]]).cuda()
    bounds = F.pad(mask.sum(-1).cumsum(0, dtype=torch.int32), (1, 0))
    assert bounds.tolist() == [0, 2, 5]
    assert mask.flatten().nonzero().shape == (5, 1)
    assert torch.zeros_like(made_up(2)).tolist() == [0, 0]
    assert made_up(2, 3, 4096)[mask.bool()].shape == (5, 4096)
    assert made_up(2, 3).masked_select(mask.bool()).shape == (5,)
    with torch.inference_mode():
        assert int(mask.reshape(-1).float().to("cpu").sum()) == 5


@strict
def test_an_empty_tensor_turns_real_as_it_is_filled():
    bounds = made_up(3, dtype=torch.int64)
    bounds[0] = 0
    assert bounds[0].item() == 0
    assert is_made_up(bounds)
    torch.cumsum(torch.tensor([2, 3], device="cuda"), 0, out=bounds[1:])
    assert bounds.tolist() == [0, 2, 5]
    inverse = made_up(3, dtype=torch.int64)
    inverse[torch.tensor([2, 0, 1], device="cuda")] = torch.arange(3, device="cuda")
    assert inverse.tolist() == [1, 2, 0]
    inverse[1] = made_up(1, dtype=torch.int64)[0]
    assert [is_made_up(element) for element in inverse] == [False, True, False]


@strict
def test_what_comes_from_empty_a_kernel_or_a_large_operation_is_made_up():
    written, other = torch.ones(8, device="cuda"), torch.ones(8, device="cuda")
    other.data_ptr()
    scenarios.note_write(written[4:].data_ptr())
    for unknown in (0, 12345, written.data_ptr() + 32, (1 << 61) - 1):
        scenarios.note_write(unknown)
    assert not is_made_up(other)
    large = torch.ones(1024, 1024, device="cuda")
    for x in (made_up(2), written[:1], large.sum(), torch.ones(1 << 20).cuda()[:2]):
        assert is_made_up(x)
        assert is_made_up(x.cpu() + 1)
    (norm := torch.nn.BatchNorm1d(2).cuda())(made_up(4, 2))
    assert is_made_up(norm.running_mean)
    assert is_made_up(torch.nn.init.trunc_normal_(large))
    assert not is_made_up(torch.nn.init.trunc_normal_(other))
    assert not is_made_up(written.zero_())
    assert torch.ones(1024, 1024).sum() == 1 << 20


@strict
def test_reading_a_made_up_value_names_the_line_and_the_fixes():
    x = made_up(2)
    for read in (
        lambda: x[0].item(),
        lambda: bool(x.any()),
        lambda: f"{x[0]:.2f}",
        lambda: x.tolist(),
        lambda: x.cpu().numpy(),
        lambda: str(x),
        lambda: x.nonzero(),
        lambda: x.unique(),
        lambda: x[x > 0],
        lambda: torch.equal(x, x + 1),
        lambda: torch.tensor([x[0], x[1]]),
        lambda: x.repeat_interleave(x.long()),
        lambda: torch.save(x, io.BytesIO()),
    ):
        with pytest.raises(DryRunError, match=r'readback = "zeros".*--on-device') as caught:
            read()
        assert str(caught.value).startswith(f"{__file__}:{read.__code__.co_firstlineno}: ")


@strict
def test_a_listener_hears_of_a_read_that_the_program_swallows():
    heard = []
    errors.listeners.append(heard.append)
    with contextlib.suppress(Exception):
        made_up(1).item()
    errors.listeners.clear()
    assert [type(error) for error in heard] == [DryRunError]


@strict
def test_made_up_indices_and_probabilities_do_not_fail():
    index = made_up(4, dtype=torch.int64) - 100
    table = torch.ones(3, 2, device="cuda")
    assert F.embedding(index, table).shape == table[index].shape == (4, 2)
    assert F.one_hot(index, 3).shape == (4, 3)
    assert F.cross_entropy(made_up(4, 3), index).shape == ()
    assert torch.multinomial(made_up(2, 9), 1).dtype == torch.int64
    assert torch.distributions.Categorical(logits=made_up(2, 9)).sample().shape == (2,)
    assert index.repeat_interleave(index, output_size=7).shape == (7,)
    table[made_up(3, dtype=torch.bool)] = 0


@strict
def test_wrong_shapes_fail_whether_or_not_values_are_made_up():
    for make in (made_up, lambda *shape: torch.ones(shape, device="cuda")):
        for wrong in (torch.mm, torch.add, torch.Tensor.add_):
            with pytest.raises(RuntimeError):
                wrong(make(2, 3), make(2, 4))


@strict
def test_results_keep_cudas_strides_and_dtypes():
    x = made_up(2048, 1024, dtype=torch.bfloat16).t()
    assert ((x * 2).stride(), x.float().stride(), x.contiguous().stride()) == (
        (1, 1024),
        (1, 1024),
        (2048, 1),
    )
    integers = made_up(2, dtype=torch.int32)
    assert [(integers * k).dtype for k in (1, 1.0)] == [torch.int32, torch.float32]
    out = made_up(0)
    assert torch.mm(x.float(), made_up(2048, 512), out=out) is out
    assert (out.shape, out.is_cuda) == ((1024, 512), True)
    assert made_up(1 << 16).resize_(1 << 20).is_cuda


@strict
def test_a_storage_can_be_freed_and_regrown():
    x = made_up(1 << 20)
    storage = x.untyped_storage()
    storage.resize_(0)
    assert storage.data_ptr() == storage.nbytes() == 0
    storage.resize_(4 << 20)
    assert (x + 1).is_cuda
    assert x.data_ptr()


@strict
def test_a_hundred_gigabytes_cost_no_memory():
    gc.collect()
    before = torch.cuda.memory_allocated()
    huge = torch.zeros(100 << 30, dtype=torch.uint8, device="cuda") + 1
    assert torch.cuda.memory_allocated() - before == 100 << 30
    del huge
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_allocated() >= 200 << 30


@strict
def test_pinned_memory_is_remembered():
    assert not torch.ones(2).is_pinned()
    for x in (torch.ones(2).pin_memory(), torch.ones(2, pin_memory=True)):
        assert x.is_pinned()
        assert x.to("cuda", non_blocking=True).tolist() == [1, 1]


@strict
def test_checkpoints_keep_their_device_and_obey_map_location():
    torch.save({"host": torch.ones(2), "there": torch.ones(2, device="cuda")}, "small.pt")
    for location, expected in {None: "cpu cuda", "cuda": "cuda cuda", "cpu": "cpu cpu"}.items():
        loaded = torch.load("small.pt", map_location=location).values()
        assert [x.device.type for x in loaded] == expected.split()
        assert [x.tolist() for x in loaded] == [[1, 1], [1, 1]]
    torch.save(torch.arange(100_000), "labels.pt")
    assert torch.load("labels.pt", map_location="cuda")[-1] == 99_999


@strict
def test_fake_tensors_on_cuda_are_left_to_torch():
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(4, device="cuda") + 1
    assert isinstance(x, torch._subclasses.FakeTensor)
    assert x.device == CUDA


@zeros
def test_made_up_values_read_as_zeros_and_real_ones_as_they_are():
    written = torch.ones(3, device="cuda")
    scenarios.note_write(written.data_ptr())
    written[1] = 7
    assert written.tolist() == [0, 7, 0]
    assert (made_up(2) + 5).cpu().numpy().tolist() == [0, 0]
    assert made_up(4096, 4096).sum().item() == 0
    assert made_up(5).nonzero().shape == (0, 1)
    assert made_up(5)[made_up(5, dtype=torch.bool)].shape == (0,)
    assert repr(made_up(2)) == "tensor([0., 0.], device='cuda:0')"


@zeros
def test_conditions_follow_from_the_zeros_so_that_loops_end():
    token = made_up(1, 100).argmax(-1)
    unfinished = torch.ones(1, dtype=torch.int64, device="cuda")
    for at_limit in (False, True):
        unfinished &= ~((token == 2) | at_limit)
        assert bool(unfinished.max() == 0) == at_limit
    assert (made_up(1) / made_up(1)).isfinite()
    assert torch.arange(3, device="cuda")[token + 100].tolist() == [0]
    scenarios.note_write((derived := token + 1).data_ptr())
    assert derived.item() == 0
