"""The device that a dry run shows, and the threads and processes in which it holds."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

import kbundle
from kbundle.model.cards import torch_properties
from kbundle.model.devices import BUILT_IN, typical_device
from tests.extras.capture.scenarios import Group, needs_cuda_build, python, start
from tests.runtime import probes

l4 = Group(device="l4")


def works():
    x = torch.ones(2, device="cuda", requires_grad=True)
    (x + torch.tensor([1, 2], device=x.device)).sum().backward()
    return x.grad.is_cuda and torch.empty(1 << 40, device="cuda").is_cuda


@l4
def test_every_query_gives_the_profiles_answer():
    cuda, accelerator = torch.cuda, torch.accelerator
    assert (cuda.is_available(), cuda.device_count(), cuda.current_device()) == (True, 1, 0)
    assert (cuda.get_device_name(), cuda.get_device_capability("cuda:0")) == ("NVIDIA L4", (8, 9))
    properties = cuda.get_device_properties(0)
    assert properties.multi_processor_count == 58
    assert properties.shared_memory_per_block_optin == 99 * 1024
    assert cuda.mem_get_info()[1] == accelerator.get_memory_info()[1] == properties.total_memory
    assert cuda.is_bf16_supported(including_emulation=False)
    assert (accelerator.current_accelerator().type, accelerator.device_count()) == ("cuda", 1)
    assert accelerator.current_device_index() == torch._C._cuda_getDevice() == 0
    assert torch.get_device_module() is cuda
    assert torch.version.cuda
    assert torch.backends.cuda.is_built()
    assert torch.backends.cudnn.is_available()
    assert torch.backends.cudnn.version() > 90000
    with cuda.device(0), accelerator.device_index(0), cuda.nvtx.range("step"):
        cuda.synchronize()
        cuda.empty_cache()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        pass


@l4
def test_memory_statistics_count_cuda_tensors():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kept = [torch.ones(1, device="cuda"), torch.ones(1000)]
    assert torch.cuda.memory_allocated() == torch.accelerator.memory_allocated() == before + 512
    kept.clear()
    assert torch.cuda.max_memory_reserved() >= torch.cuda.max_memory_allocated() == before + 512
    assert torch.cuda.memory_summary()


@l4
def test_streams_have_distinct_handles_and_each_thread_its_own_current_one():
    def current():
        return torch._C._cuda_getCurrentRawStream(0)

    first, second = torch.cuda.Stream(), torch.Stream("cuda")
    with torch.cuda.stream(first):
        assert current() == first.cuda_stream != 0
        assert torch.cuda.current_stream() == first
        assert torch.accelerator.current_stream().stream_id == first.stream_id
        with second:
            assert current() not in (0, first.cuda_stream)
        with ThreadPoolExecutor() as pool:
            assert pool.submit(current).result() == 0
        torch.ones(1, device="cuda").record_stream(first)
    assert current() == torch.cuda.default_stream().cuda_stream == 0
    assert isinstance(first, torch.Stream)
    for kind in (torch.cuda.Event, torch.Event):
        begin, end = kind(enable_timing=True), kind(enable_timing=True)
        begin.record()
        second.wait_event(first.record_event(end))
        assert begin.elapsed_time(end) > 0


@l4
def test_what_a_graph_replays_is_made_up():
    x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        y = x + 1
    assert not torch.cuda.is_current_stream_capturing()
    graph.replay()
    assert x.tolist() == [1, 1]
    with pytest.raises(kbundle.DryRunError):
        y.tolist()
    sample = torch.ones(2, 4, device="cuda", requires_grad=True)
    torch.cuda.make_graphed_callables(torch.nn.Linear(4, 4).cuda(), (sample,))(
        sample
    ).sum().backward()


@l4
def test_seeds_repeat_and_cuda_leaves_the_hosts_numbers_alone():
    def draw(device, **options):
        return torch.randint(1000, (8,), device=device, **options).tolist()

    torch.manual_seed(1)
    expected = draw("cpu"), draw("cuda")
    torch.manual_seed(1)
    with torch.random.fork_rng():
        assert draw("cuda") != draw("cuda")
    assert (draw("cuda"), draw("cpu")) == expected[::-1]
    generators = [torch.Generator("cuda").manual_seed(2), torch.Generator(device=0).manual_seed(2)]
    assert draw("cuda", generator=generators[0]) == draw("cuda", generator=generators[1])
    assert (generators[0].device.type, torch.Generator().device.type) == ("cuda", "cpu")
    assert isinstance(torch.default_generator, torch.Generator)
    assert torch.randn(1 << 20, device="cuda", generator=generators[0]).is_cuda


@l4
def test_it_holds_in_threads_child_processes_and_data_loaders():
    with ThreadPoolExecutor(2) as threads:
        assert all(threads.map(lambda _: works(), range(4)))
    with multiprocessing.get_context("spawn").Pool(1, start) as children:
        assert children.apply(works)
    loader = DataLoader(TensorDataset(torch.arange(4)), 2, num_workers=1, pin_memory=True)
    assert [(x.is_pinned(), x.cuda().tolist()) for (x,) in loader] == [
        (True, [0, 1]),
        (True, [2, 3]),
    ]


@l4
def test_nccl_works_with_one_process():
    store = dist.HashStore()
    dist.init_process_group("nccl", store=store, rank=0, world_size=1, device_id=0)
    x, gathered = torch.ones(2, device="cuda"), torch.empty(2, device="cuda")
    dist.all_reduce(x)
    dist.all_gather_into_tensor(gathered, x)
    dist.barrier()
    assert gathered.tolist() == [1, 1]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 1024).cuda(), [0])
    for _ in range(2):
        model(torch.ones(2, 1024, device="cuda")).sum().backward()
    assert model.module.weight.grad.is_cuda
    dist.destroy_process_group()


EARLIER_THREADS = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor

def install():
    from tests.extras.capture.scenarios import start
    start()

def train():
    import torch
    x = torch.ones(1024, 1024, device="cuda", requires_grad=True)
    (x @ x + 1).softmax(-1).sum().backward()
    return x.grad.device

with ThreadPoolExecutor(1) as earlier, ThreadPoolExecutor(1) as installer:
    earlier.submit(int).result()
    installer.submit(install).result()
    print(train(), earlier.submit(train).result())
assert not {"triton", "torch._dynamo"} & set(sys.modules)
"""


@needs_cuda_build
def test_it_reaches_threads_that_began_before_it_and_imports_no_compiler():
    assert python("-c", EARLIER_THREADS).split() == ["cuda:0", "cuda:0"]


DECLARED = """
import sys, kbundle
from tests.extras.capture.scenarios import start
start()
import torch
scale = kbundle.load(sys.argv[1])["scale"]
x = torch.ones(64, device="cuda")
with kbundle.dry_run("h100"), kbundle.record() as recording, torch.cuda.stream(torch.cuda.Stream()):
    for view in (x, x[3:], x[:0], torch.nn.Parameter(x)) * 2:
        scale(view, 1.0, 8)
    try:
        scale(x.cpu(), 1.0, 8)
    except kbundle.ArgumentError as error:
        print(error)
"""


@needs_cuda_build
def test_declared_kernels_take_its_tensors(shared_folder):
    bundle = probes.shipped(shared_folder) / "probes.kbundle"
    assert "is a tensor on cpu" in python("-c", DECLARED, bundle)


def test_an_old_torch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    with pytest.raises(kbundle.DryRunError, match=r"torch 2\.11 and later, and this is 2\.9\.1"):
        start()


def test_every_profile_has_plausible_properties():
    for profile in (*BUILT_IN.values(), typical_device(103)):
        properties = torch_properties(profile)
        assert properties.major * 10 + properties.minor == profile.sm
        assert properties.total_memory > 8 << 30
