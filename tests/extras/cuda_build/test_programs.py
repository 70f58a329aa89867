"""Unedited programs ship with no GPU, and the bundle serves what stock torch would launch."""

import subprocess
from pathlib import Path

import pytest

from tests.extras.cuda_build import machine

PROGRAMS = Path(__file__).with_name("programs")
TWO_RANKS = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
ORACLE = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TRITON_DISABLE_LINE_INFO": "1"}
"""Workers would only cost time here, and line tables change the code. All else is stock."""
RUN = ["kbundle", "run", "app.kbundle", "--on-miss", "error"]


def start(program, name, *launcher, words=()):
    command = [*(launcher or ["python"]), "main.py", *words]
    program.write({"main.py": (PROGRAMS / name).read_bytes()})
    program.run("init", "--device", "h100", "--gpus", 2, "--", *command)
    return command


def on_machine(program, command, **env):
    """The launches that the strict double saw, and the finished process."""
    own = machine.environment(program / "machines", gpus=2, strict=True, in_full=True)
    variables = own | ORACLE | env
    done = subprocess.run(
        command, cwd=program.folder, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return machine.launches_in_full(variables), done


def stock_and_served(program, command):
    program.edit("kbundle.toml", "[capture]", "[capture]\nhost_code = true")
    report = program.json("ship")
    assert not report["check"]["approximate"]
    # These programs run at fixed sizes, which is all that the replay may warn of.
    assert not [n for n in report["replay"]["notes"] if not n.startswith("warning[one-size]")]
    served, done = on_machine(program, [*RUN, "--host-code", "--", *command])
    assert ("traced afresh" in done.stderr) == bool(report["check"]["traced"])
    return on_machine(program, command)[0], served, report["check"]["traced"]


@pytest.mark.parametrize(
    ("name", "launcher", "kernels"),
    [
        ("gpt.py", TWO_RANKS, ["layer_norm_backward", "gelu"]),
        ("sharded.py", TWO_RANKS, ["copy"]),
        ("compiled.py", [], ["_scaled_dot_product", "tem_fused", "poi_fused_cos_mul"]),
    ],
    ids=["ddp", "fsdp2 and tp", "compiled"],
)
def test_each_served_launch_is_the_one_that_stock_torch_makes(
    program, monkeypatch, name, launcher, kernels
):
    # A served program races a halved reduction block in more places than stock tries one.
    monkeypatch.setenv("TORCHINDUCTOR_DYNAMIC_SCALE_RBLOCK", "0")
    stock, served, traced = stock_and_served(program, start(program, name, *launcher))
    assert not traced
    assert all(any(kernel in launch.name for launch in stock) for kernel in kernels), stock
    assert served == stock


def test_a_strict_driver_takes_launches_from_autograds_threads_and_on_a_second_gpu(program):
    command = start(program, "two_devices.py")
    program.edit("kbundle.toml", 'untuned = "all"', 'untuned = "first"')
    stock, served, _ = stock_and_served(program, command)
    adds = [(launch.device, launch.grid[0]) for launch in served if launch.name == "add"]
    assert adds == [(0, 1), (0, 2), (1, 1), (1, 2)]
    assert served == stock


def test_small_collectives_give_real_results_under_spawn(program):
    start(program, "ranks.py")
    assert program.json("replay", "--tolerate", "readback")["candidates"]


def test_ranks_share_memory_as_on_nvlink_and_none_of_it_is_real(program):
    start(program, "peers.py")
    program.run("replay")


@pytest.mark.parametrize(
    ("fault", "message"),
    [("dies", "rank 1 ended without its part"), ("differs", "4 bytes meets another's all_reduce")],
)
def test_ranks_that_cannot_meet_end_the_replay(program, fault, message):
    start(program, "ranks.py", words=[fault])
    assert message in " ".join(program.fails("replay").split())


KERNEL = """
    import torch
    x = torch.empty(4, device="cuda")
    print(x.sum().item())
    torch.compile(torch.sin)(x)
"""
LATER = """
    import sys
    from kbundle.hooks.watching import after_import

    version = "torch.version"
    after_import(version, lambda: setattr(sys.modules[version], "__version__", "2.99"))
"""
GONE = """
    name = "torch._inductor.triton_bundler"
    after_import(name, lambda: delattr(sys.modules[name].TritonBundler, "is_enabled"))
    import torch._inductor.runtime.triton_heuristics as runtime
    runtime.CachingAutotuner()
"""


def test_a_later_release_is_tried_with_a_note_until_it_lacks_a_name(program):
    program.capture({"main.py": LATER + KERNEL}, workload='readback = "zeros"')
    assert "This is torch 2.99" in program.json("replay")["notes"][0]
    program.write({"main.py": LATER + GONE + '    open("reached", "w")'})
    assert "needs torch._inductor.triton_bundler.TritonBundler.is_enabled" in " ".join(
        program.fails("replay").split()
    )
    assert not (program / "reached").exists()
