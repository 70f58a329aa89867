"""Replaying and shipping a program that never mentions kbundle."""

import sys

import pytest
import torch

from tests.double import A100, environment
from tests.extras.capture.program import script
from tests.extras.capture.scenarios import needs_cuda_build
from tests.project import ROOT

FILL = """
    @triton.jit
    def fill(x, n, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), n)
"""
TUNED = """
    import sys

    def bench(call, quantiles):
        call()
        return [1.0] * len(quantiles)

    configs = [triton.Config({"BLOCK": 256}, num_stages=9)]
    configs += [triton.Config({"BLOCK": n}) for n in (16, 32)]

    @triton.autotune(configs, key=["n"], do_bench=bench)
    @triton.jit
    def product(x, n, BLOCK: tl.constexpr):
        tile = x + tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
        if BLOCK == 256:
            tl.static_assert(False)
        tl.store(tile, tl.load(tile) + n)

    for n in map(int, sys.argv[1:] or ["64"]):
        product[(1,)](Buffer(), n)
"""


def kernels(program):
    return sorted(item["kernel"] for item in program.json("inspect", "app.kbundle")["candidates"])


def test_init_writes_a_recipe_that_ships_and_then_compiles_nothing(program, cold_cache):
    program.capture({"main.py": script(FILL, "fill[(1,)](Buffer(), 3, 32)")})
    (program / "kbundle.toml").unlink()
    made = program.json("init", "--device", "a100", "--device", "h100", "--", "python", "main.py")
    assert made["files"] == ["kbundle.toml"]
    assert program.json("ship")["build"]["compiled"] == 2
    first = (program / "app.kbundle").read_bytes()
    again = program.json("ship")
    assert (again["build"]["compiled"], again["build"]["cached"]) == (0, 2)
    assert (program / "app.kbundle").read_bytes() == first


def test_children_are_captured_and_the_users_sitecustomize_runs(program):
    main = """
        import builtins, multiprocessing, os, subprocess, sys
        assert builtins.customised

        def work(block):
            fill[(1,)](Buffer(), 3, block)

        if __name__ == "__main__":
            for method, block in [("fork", 2), ("spawn", 4)]:
                child = multiprocessing.get_context(method).Process(target=work, args=[block])
                child.start(), child.join()
                assert child.exitcode == 0
            env = {"PYTHONPATH": os.pathsep.join(sys.path)}
            subprocess.run([sys.executable, "-c", "import main; main.work(8)"], env=env, check=True)
    """
    files = {
        "main.py": script(FILL, main),
        "site/sitecustomize.py": "import builtins; builtins.customised = True",
    }
    program.capture(files, workload='env = { PYTHONPATH = "site" }').json("ship")
    assert kernels(program) == ["main.fill"] * 3


def test_a_kernel_compiled_out_of_reach_fails_the_replay(program):
    child = script(FILL, """
        signature = {"x": "*fp32", "n": "i32", "BLOCK": "constexpr"}
        source = triton.compiler.ASTSource(fill, signature, {"BLOCK": 2})
        triton.compile(source, target=triton.backends.compiler.GPUTarget("cuda", 90, 32))
    """)  # fmt: skip
    main = "import subprocess, sys; subprocess.run([sys.executable, '-S', 'child.py'], check=True)"
    program.capture({"main.py": main, "child.py": f"import sys\nsys.path += {sys.path}\n{child}"})
    assert "compiled fill in a process that capture did not reach" in program.fails("ship")


def test_what_cannot_be_captured_is_named_and_fails_ship_unless_it_is_skipped(program):
    odd = """
        @triton.jit
        def odd(x):
            tl.store(x, 1)

        fill[(1,)](Buffer(), 3, 32)
        library = triton.__path__[0] + "/backends/nvidia/lib/libdevice.10.bc"
        assert odd[(1,)](Buffer(), extern_libs={"own": library}).asm["ptx"]
    """
    program.capture({"main.py": script(FILL, odd)})
    error = program.fails("ship")
    assert "main.py:10: main.odd" in error
    assert "`skip`" in error
    assert not (program / "app.kbundle").exists()
    program.edit("kbundle.toml", "[capture]", '[capture]\nskip = ["*.od?"]')
    program.json("ship")
    assert kernels(program) == ["main.fill"]
    served = program.served(on_miss="compile")
    assert (served.names(), served.stderr) == (["fill", "odd"], "")


@pytest.mark.parametrize(("untuned", "shipped", "launches"), [("all", 2, 3), ("first", 1, 1)])
def test_an_untuned_key_ships_every_config_that_runs_or_the_first(
    program, untuned, shipped, launches
):
    program.capture({"main.py": script(TUNED)}, table=f'untuned = "{untuned}"')
    report = program.json("ship")
    assert (report["prune"]["candidates"], len(report["build"]["failed"])) == (shipped, 1)
    assert [name["bucket"] for name in report["prune"]["untuned"]] == [{"n": 64}]
    assert len(program.served(64, 4096).launches) == 2 * launches
    program.edit("main.py", "(16, 32)", "(8, 16, 32)")
    assert "it lacks BLOCK=8" in program.json("check", status=1)["changed"][0]["message"]


def test_the_device_is_the_profiles(program):
    main = """
        driver = triton.runtime.driver.active
        properties = driver.utils.get_device_properties(driver.get_current_device())
        figures = properties["max_shared_mem"], properties["multiprocessor_count"]
        print("SEES", driver.get_current_target().arch, *figures)
        fill[(1,)](Buffer(), 3, 32)
    """
    program.capture({"main.py": script(FILL, main)}, devices=["a100", "l4"])
    output = program.run("replay").stderr
    assert "SEES 80 166912 108" in output
    assert "SEES 89 101376 58" in output


def test_replay_on_a_device_launches_for_real(program):
    main = """
        from tests.double import Double
        double = Double.attach()
        fill[(7,)](Buffer(), 3, 32)
        assert [launch.grid for launch in double.launches] == [(7, 1, 1)]
    """
    program.capture({"main.py": script(FILL, main)}, devices=["a100"])
    process = program.spawn(
        "ship", "--on-device", env={**environment([A100]), "PYTHONPATH": str(ROOT)}
    )
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    assert kernels(program) == ["main.fill"]


@needs_cuda_build
def test_a_read_of_a_made_up_value_names_its_line_even_if_the_program_catches_it(program):
    main = """
        import torch
        fill[(1 << 20,)](x := torch.zeros(32, device="cuda"), 3, 32)
        try:
            x.sum().item()
        except Exception:
            pass
    """
    program.capture({"main.py": script(FILL, main)})
    error = program.fails("replay")
    assert "main.py:12: `item` or `bool` reads a value that the dry run made up" in error
    assert 'tolerate = ["readback"]' in error


def test_three_recorded_batches_serve_all_to_64_with_no_compile_or_benchmark(program):
    main = TUNED.replace('or ["64"]', "or (16, 32, 64)")
    program.capture({"main.py": script(main)}, table='untuned = "first"\ngeneric = true')
    assert program.json("ship")["prune"]["candidates"] == 2
    launches = program.served(*range(1, 65)).launches
    assert [int.from_bytes(launch[4][1], "little") for launch in launches] == [*range(1, 65)]


def test_prune_points_out_a_constant_that_took_many_values_and_equal_code_is_stored_once(program):
    main = """
        @triton.jit
        def fill(x, UNUSED: tl.constexpr):
            tl.store(x, 1)

        for size in (3, 5, 7):
            fill[(1,)](Buffer(), size)
    """
    report = program.capture({"main.py": script(main)}).json("ship")["prune"]
    assert (report["candidates"], report["modules"]) == (3, 1)
    assert "UNUSED of main.fill took 3 values (3, 5, 7)" in report["notes"][0]


@needs_cuda_build
def test_python_kernels_that_take_over_torchs_operators_are_captured(program):
    main = """
        import torch
        library = torch.library.Library("aten", "IMPL")
        library.impl("sin", lambda x: (fill[(1,)](x, 3, 32), x.clone())[1], "CUDA")
        x = torch.ones(4, 32, 1, device="cuda")
        assert torch.sin(x.clone()).is_cuda
        assert torch.bmm(x.mT, x).tolist() == [[[32.0]]] * 4
        torch.bmm(x, x.mT)
        assert torch.histc(torch.tensor([0, 1, 1], device="cuda"), 2, 0, 2).tolist() == [1, 2]
    """
    report = program.capture({"main.py": script(FILL, main)}, table='skip = ["fill"]').json("ship")
    assert "`skip` has 'fill', which no kernel matches" in report["replay"]["notes"][-1]
    own, *torchs = kernels(program)
    assert own == "main.fill"
    assert len(torchs) == (torch.__version__ >= "2.13")


def test_diff_tells_closures_apart_and_a_grid_is_held_to_the_devices_limits(program):
    main = """
        def make(value):
            VALUE = tl.constexpr(value)

            @triton.jit
            def inner(x):
                tl.store(x, VALUE)
            return inner

        for value in (1, 2):
            make(value)[(1, 7)](Buffer())
    """
    program.capture({"main.py": script(main)}).json("ship")
    (program / "app.kbundle").rename(program / "old.kbundle")
    program.edit("main.py", "(1, 2)", "(1, 3, 4)")
    program.json("ship")
    changes = program.json("diff", "old.kbundle", "app.kbundle")
    assert [len(changes[kind]) for kind in ("added", "dropped", "recompiled")] == [1, 0, 1]
    assert len(program.json("why", "app.kbundle", "inner")["candidates"]) == 3
    program.edit("main.py", "(1, 7)", "(1, 70000)")
    assert "main.make.inner cannot be launched" in program.fails("replay")
