"""`kbundle tune` on a captured autotuner. The double's clock is scripted by the block size."""

import json
import shutil

import pytest

from tests.double import A100, H100, environment
from tests.extras.capture.program import script
from tests.project import ROOT

MAIN = script("""
    import json, os, signal, sys
    from tests.double import FAULT, Double

    events, times = [], json.load(open("times.json"))

    def play(launch):
        events.append("launch")
        time = times[str(launch.grid[1])][str(launch.grid[0])]
        if time == "interrupt":
            os.kill(os.getpid(), signal.SIGKILL)
        return FAULT if time == "fault" else time

    if not sys.argv[1:]:
        Double.attach().on_launch = play

    class Watched(Buffer):
        def zero_(self):
            events.append("zero")

        def clone(self):
            events.append("save")

        def copy_(self, saved):
            events.append("restore")

    def hook(named):
        events.append("hook")

    def prune(configs, named, **_):
        return [config for config in configs if config.kwargs["BLOCK"] <= named["n"]]

    @triton.autotune(
        [triton.Config({"BLOCK": n}, pre_hook=hook) for n in (16, 32, 64)],
        key=["n"],
        reset_to_zero=["total"],
        restore_value=["x"],
        prune_configs_by={"early_config_prune": prune},
        do_bench=lambda *_, **__: sys.exit("Triton benchmarks"),
    )
    @triton.jit
    def gather(x, total, n, BLOCK: tl.constexpr):
        tl.atomic_add(total, tl.sum(tl.load(x + tl.arange(0, BLOCK))) + n)

    for n in map(int, sys.argv[1:] or times):
        gather[lambda meta: (meta["BLOCK"], n)](Watched(), Watched(), n)
    json.dump(events, open("events.json", "w"))
""")
TIMES = {48: {16: 30, 32: 20}, 4096: {16: 40, 32: 30, 64: 10}}


@pytest.fixture
def app(program, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return program.capture({"main.py": MAIN, "times.json": json.dumps(TIMES)})


def tune(app, *flags, gpu=H100, status=0):
    process = app.spawn("tune", "--json", *flags, env=environment([gpu]))
    output, errors = process.communicate()
    assert process.returncode == status, errors
    return json.loads(output)


def winners(app):
    results = json.loads((app / "tuning.json").read_text())["results"]
    return [(result["bucket"][0], result["winner"]["tune"]["BLOCK"]) for result in results]


def test_winners_ship_alone_from_a_machine_with_no_gpu_and_serve_the_nearest_keys(app):
    assert "2 untuned" in app.fails("ship", "--require-tuned")
    tune(app)
    assert winners(app) == [(48, 32), (4096, 64)]
    events = " ".join(json.loads((app / "events.json").read_text()))
    assert "hook zero save launch restore hook zero save launch" in events
    assert events.endswith("zero hook launch")
    assert app.json("ship", "--require-tuned")["prune"]["candidates"] == 2
    grids = [launch[2][0] for launch in app.served(48, 4096, 1024, 64, 32).launches]
    assert [grid[0] for grid in grids] == [32, 64, 64, 32, 32]
    won = app.json("inspect", "app.kbundle")["winners"]
    assert sorted((w["bucket"]["n"], w["time_us"], w["default_us"]) for w in won) == [
        (48, 20, 30),
        (4096, 10, 40),
    ]
    kept = app.json("why", "app.kbundle", "main.gather")["candidates"]
    assert [item["wins"][0]["tune"]["BLOCK"] for item in kept] == [32, 64]


def test_a_new_config_keeps_the_winners_until_the_next_race_and_an_edit_makes_them_stale(app):
    tune(app)
    app.json("ship")
    shutil.copy(app / "app.kbundle", app / "old.kbundle")
    assert tune(app)["kept"] == 2
    app.edit("main.py", "(16, 32, 64)", "(16, 32, 64, 128)")
    app.write({"times.json": json.dumps(TIMES | {4096: {64: 10, 128: 5}})})
    assert app.json("ship", "--require-tuned")["build"]["compiled"] == 0
    assert (tune(app)["kept"], winners(app)) == (1, [(48, 32), (4096, 128)])
    assert "tuning.json has BLOCK=128" in app.json("check", status=1)["changed"][0]["message"]
    assert "other winners" in app.fails("prune")
    app.json("ship")
    (change,) = app.json("diff", "old.kbundle", "app.kbundle")["winners"]
    assert (change["old"]["BLOCK"], change["new"]["BLOCK"]) == (64, 128)
    app.edit("main.py", "+ n)", "+ n)  # The same code.")
    app.json("ship", "--require-tuned")
    app.edit("main.py", "+ n)", "- n)")
    app.write({"times.json": json.dumps(TIMES | {4096: TIMES[4096] | {128: 5}})})
    assert "2 stale" in app.fails("ship", "--require-tuned")
    assert tune(app)["kept"] == 0


def test_a_fault_costs_one_restart_and_a_killed_run_resumes(app):
    app.write(
        {"times.json": json.dumps({48: {16: "fault", 32: 20}, 4096: {32: "interrupt", 64: 1}})}
    )
    assert tune(app, status=1)["restarts"] == 1
    app.write({"times.json": json.dumps(TIMES)})
    report = tune(app)
    assert (report["kept"], report["restarts"], winners(app)) == (1, 0, [(48, 32), (4096, 64)])
    assert "faulted" in report["results"][0]["disqualified"][0]["reason"]


def test_results_merge_and_those_of_a_kernel_that_is_gone_are_cleaned(app):
    tune(app, gpu=A100)
    (app / "tuning.json").rename(app / "a100.json")
    tune(app)
    assert len(app.json("tune", "--merge", "a100.json")["results"]) == 2
    assert app.json("tune", "--clean")["removed"] == 0
    (app / "main.py").write_text(MAIN.replace("gather", "renamed"))
    app.json("replay")
    assert app.json("tune", "--clean")["removed"] == 2
