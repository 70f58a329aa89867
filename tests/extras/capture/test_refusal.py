"""Where the stand-in libraries cannot be loaded, only a program that uses CUDA is refused."""

import pytest

from tests.extras.capture.program import script
from tests.extras.capture.scenarios import has_cuda_build, needs_cuda_build
from tests.extras.test_torch_ops import FILES, WORKLOAD

FILL = """
    @triton.autotune([triton.Config({"BLOCK": n}) for n in (16, 32)], [], reset_to_zero=["x"])
    @triton.jit
    def fill(x, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), 1)
"""
cpu_build = pytest.mark.skipif(has_cuda_build(), reason="needs torch's CPU build")


@pytest.fixture(
    params=[
        pytest.param("CPU build", marks=cpu_build),
        pytest.param("no C compiler", marks=needs_cuda_build),
    ]
)
def advice(request, cold_cache, monkeypatch):
    """Takes the C compiler away, and gives the cause and the command that a refusal must name."""
    monkeypatch.setenv("CC", "/nonexistent/cc")
    if request.param == "CPU build":
        return "CUDA build", "`pip install --force-reinstall torch`"
    return "no C compiler", "`apt-get install build-essential`"


def test_a_program_that_could_fall_back_on_the_cpu_is_stopped_where_it_uses_cuda(program, advice):
    main = """
        import torch
        fill[(1,)](Buffer())
        device = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            torch.nn.Linear(2, 2).to(device)
        except BaseException:
            print("It went on.")
    """
    ended = program.capture({"main.py": script(FILL, main)}).run("ship", status=1).stderr
    error = " ".join(ended.rpartition("error: ")[2].split())
    assert all(words in error for words in ("main.py:14: this uses CUDA", *advice))
    assert "It went on." not in ended
    assert not (program / "app.kbundle").exists()


def test_a_gpu_that_is_named_by_its_number_is_refused_too(program, advice):
    main = "import torch\ntorch.nn.Linear(2, 2).to(0)"
    error = " ".join(program.capture({"main.py": main}).fails("replay").split())
    assert all(words in error for words in ("main.py:2: this uses CUDA", *advice))


USES = [
    "torch.ones(1, device='cuda')",
    "torch.ones(1).to(torch.accelerator.current_accelerator() or 'cpu')",
    "[torch.ones(1).to(f'cuda:{n}') for n in range(torch.cuda.device_count())]",
    "torch.backends.cuda.is_built() and torch.ones(1).cuda()",
    "torch.cuda.get_device_capability()",
    "torch.cuda.is_bf16_supported()",
    "torch.cuda.set_device(0)",
    "torch.cuda.Stream()",
    "torch.cuda.Event()",
    "torch.cuda.CUDAGraph()",
    "torch.ones(1).pin_memory()",
    "torch.load(io.BytesIO(saved.getvalue()), map_location='cuda')",
    "torch.distributed.init_process_group('nccl')",
]


def test_every_way_of_starting_cuda_is_refused_and_a_pool_is_not_left_waiting(program, advice):
    main = f"""
        import io, multiprocessing, torch
        torch.save(torch.ones(1), saved := io.BytesIO())

        def run(use):
            eval(use)

        with multiprocessing.get_context("fork").Pool(1) as pool:
            for use in {USES}:
                try:
                    pool.apply_async(run, [use]).get(100)
                except Exception as error:
                    print("refused" if {advice[0]!r} in str(error) else error, use)
    """
    printed = program.capture({"main.py": script(main)}).run("replay", status=1).stderr
    assert [use for use in USES if f"refused {use}" not in printed] == []


def test_triton_ships_with_meta_tensors_beside_work_on_the_host(program, advice):
    main = """
        import torch
        from torch._inductor.codecache import CacheBase

        torch.manual_seed(0)
        assert torch.cuda.is_available()
        weight = torch.ones(32, requires_grad=True)
        torch.compile(torch.sum, backend="aot_eager")(weight).backward()
        torch.optim.AdamW([weight]).step()
        CacheBase.get_system()  # torch's own search for a GPU.
        for x in torch.utils.data.DataLoader([weight.grad], pin_memory=True):
            fill[(1,)](Buffer() if x.sum() == 32 else None)
        fill[(1,)](torch.empty(32, dtype=torch.half, device="meta"))
    """
    report = program.capture({"main.py": script(FILL, main)}).json("ship")
    assert (report["prune"]["candidates"], report["replay"]["notes"]) == (4, [])


def test_triton_ships_with_no_torch(program, advice):
    main = """
        import sys
        fill[(1,)](Buffer())
        assert "torch" not in sys.modules
    """
    report = program.capture({"main.py": script(FILL, main)}).json("ship")
    assert report["prune"]["candidates"] == 2


@pytest.mark.parametrize("table", ["", "[capture]"])
def test_declared_kernels_take_meta_and_fake_tensors(program, advice, table):
    recipe = FILES["kbundle.toml"] + table
    program.write(FILES | {"kbundle.toml": recipe, "workload.py": WORKLOAD})
    assert program.json("ship")["prune"]["candidates"] == 3


def test_doctor_lists_the_patches_that_refuse(program, advice):
    report = program.json("doctor", "--patches")
    assert "torch.cuda._lazy_init" in report["patches"]["dryrun.refusal"]
    assert report["patches"]["jits.inductor"]


@needs_cuda_build
def test_doctor_lists_the_patches_of_the_dry_run(program):
    patches = program.json("doctor", "--patches")["patches"]
    assert patches["dryrun.values"]
    assert "dryrun.refusal" not in patches


@needs_cuda_build
def test_a_library_of_nvidias_that_is_loaded_before_torch_is_named(program):
    main = """
        from cuda.pathfinder import load_nvidia_dynamic_lib
        load_nvidia_dynamic_lib("cudart")
        import torch
        torch.ones(1, device="cuda")
    """
    error = " ".join(program.capture({"main.py": main}).fails("replay").split())
    assert "main.py:4: this uses CUDA" in error
    assert "was loaded before torch. Put `import torch` before" in error
