"""`kbundle tune` and what follows it. Workloads are processes, each with a double of its own."""

import json
import subprocess
import sys

import pytest

from tests.double import A100, environment
from tests.tuning.stage import arrays


def files(app):
    return {path: path.read_bytes() for path in app.folder.rglob("*") if path.is_file()}


def test_winners_from_a_gpu_ship_without_one_and_without_any_loser(app, use_gpu):
    app.script({64: [40, "wrong", 10, 20], 1024: [40, 30, 25, 20]})
    output = app.run("tune").stdout
    assert app.winners() == [(64, 3), (1024, 4)]
    rows = [line.split() for line in output.splitlines()]
    assert ["64", "V=3", "10.0", "±", "0.0", "40.0", "4.00x"] in rows
    assert "twice on h100, by pow2(n)" in output
    assert "twice(V=2) was disqualified: wrong result" in output
    assert not list((app / "kbundle-out").glob("traces/*"))

    app.take_launches()
    ship = app.spawn("ship", "--require-tuned", env=environment([]))
    _, errors = ship.communicate()
    assert ship.returncode == 0, errors
    assert app.shipped() == [("sm_90", 3), ("sm_90", 4)]

    # Production: no tuning file, and a size that nobody tuned, which is nearer to 1024.
    (app / "tuning.json").unlink()
    app.script({64: [1] * 4, 1024: [1] * 4, 500: [1] * 4})
    subprocess.run([sys.executable, "-m", "tests.tuning.stage"], cwd=app.folder, check=True)
    assert app.take_launches() == [(64, 3), (1024, 4), (500, 4)]


def test_ship_tune_does_it_all(app, use_gpu):
    report = app.json("ship", "--tune", "--require-tuned")
    assert report["tune"]["results"] == app.results()
    assert app.shipped() == [("sm_90", 3)]


def test_candidates_that_fault_or_hang_cost_one_restart_each(app, use_gpu):
    app.script({32: [40, 30, 10, 20], 64: ["fault", "hang", 30, 20], 128: [1, 1, 10, 20]})
    run = app.run("tune", "--json", "--patience", 1)
    assert json.loads(run.stdout)["restarts"] == 2
    assert "Traceback" not in run.stderr
    assert app.winners() == [(32, 3), (64, 4), (128, 3)]
    fault, hang = (item["reason"] for item in app.results()[1]["disqualified"])
    assert ("ILLEGAL_ADDRESS" in fault, hang) == (True, "hung for 1 s")
    launches = app.take_launches()
    assert [launches.count(each) for each in [(32, 1), (64, 1), (64, 2), (128, 1)]] == [4, 1, 1, 0]

    app.script({64: [5, 30, 30, 20]})
    assert app.json("tune", "--retune")["kept"] == 2
    assert app.winners() == [(32, 3), (64, 1), (128, 3)]


def test_killed_run_resumes_without_measuring_again(app, use_gpu):
    app.script({64: [40, 30, 10, 20], 128: [40, 30, "interrupt", 20]})
    assert "resumes" in app.fails("tune")
    [finished] = app.results()
    app.take_launches()

    app.script({64: [1, 30, 10, 20], 128: [40, 30, 25, 20]})
    report = app.json("tune")
    assert (len(report["results"]), report["kept"]) == (1, 1)
    assert [launch for launch in app.take_launches() if launch[0] == 64] == [(64, 3)]
    assert app.results()[0] == finished
    assert app.winners() == [(64, 3), (128, 4)]


def test_budget_option_reaches_the_race(app, use_gpu):
    app.script({64: [60e6, 50e6, 1, 1]})
    report = app.json("tune", "--budget", 200)
    assert app.winners() == [(64, 2)]
    assert "2 of its candidates untried" in report["notes"][0]


def test_second_gpu_adds_to_the_file_and_to_the_bundle(app, use_gpu):
    app.run("tune")
    [first] = app.results()
    use_gpu(A100)
    app.add_target("sm_80")
    app.script({64: [40, 5, 10, 20]}).run("ship", "--tune")
    assert app.results()[0]["device"]["name"] == A100.name
    assert app.results()[1] == first
    assert app.shipped() == [("sm_80", 2), ("sm_90", 3)]


@pytest.mark.parametrize("words", [["tune"], ["ship", "--tune"]])
def test_without_a_gpu_nothing_is_written(app, words):
    before = files(app)
    process = app.spawn(*words, env=environment([]))
    _, errors = process.communicate()
    assert process.returncode == 1
    assert "Tuning needs a GPU, and nothing was written" in errors
    assert "dry_run" not in errors
    assert files(app) == before


def test_untuned_bucket_takes_the_default_and_fails_require_tuned(app):
    app.run("replay")
    assert "1 untuned (twice(pow2(n)=64) on h100)" in app.fails("prune", "--require-tuned")
    assert not (app / "app.kbundle").exists()
    assert "No winner is tuned for 1 of the buckets of twice" in app.run("prune").stdout
    assert app.shipped() == [("sm_90", 1)]


def test_stale_winner_is_shipped_and_reported(app, tuned):
    tuned([40, 30, 10, 20])(*arrays(64))
    app.edit("kernels.cu", "2 * x", "3 * x")
    assert "1 stale winner" in app.run("ship").stdout
    assert app.shipped() == [("sm_90", 3)]
    assert "1 stale (twice(pow2(n)=64) on h100)" in app.fails("prune", "--require-tuned")


def test_winner_raced_for_another_target_is_stale(app, tuned):
    tuned([40, 30, 10, 20])(*arrays(64))
    app.edit("kbundle.toml", '"sm_90"', '"sm_90a"')
    app.edit("kernels.cu", "2 * x", "3 * x")
    assert "1 stale" in app.fails("ship", "--require-tuned")


def test_prune_refuses_traces_made_under_other_winners(app, tuned):
    app.run("replay")
    tuned([40, 30, 10, 20])(*arrays(64))
    assert "made under other tuned winners for twice" in app.fails("prune")


def test_winner_that_the_recipe_lacks_is_an_error_until_it_is_cleaned(app, tuned):
    tuned([40, 30, 10, 20])(*arrays(64))
    tuned([40, 5, 10, 20])(*arrays(128))
    app.edit("kbundle.toml", "[1, 2, 3, 4]", "[1, 2, 4]")
    assert "no longer has: twice(V=3)" in app.fails("ship")
    assert app.json("tune", "--clean")["removed"] == 1
    assert app.winners() == [(128, 2)]


def test_tune_replaces_lost_winners_and_points_out_those_it_did_not_reach(app, tuned, use_gpu):
    for n in (64, 128):
        tuned([40, 30, 10, 20])(*arrays(n))
    app.edit("kbundle.toml", "[1, 2, 3, 4]", "[1, 2, 4]")
    app.run("build")
    assert "--clean" in app.json("tune")["notes"][0]
    assert app.winners() == [(64, 4), (128, 3)]


def test_buckets_of_another_tune_by_are_not_reinterpreted(app, tuned):
    tuned([40, 30, 10, 20])(*arrays(64))
    app.edit("kbundle.toml", '"pow2(n)"', '"n"')
    report = app.json("ship")
    assert [name["bucket"] for name in report["prune"]["untuned"]] == [{"n": 64}]
    assert app.shipped() == [("sm_90", 1)]
    assert app.json("tune", "--clean")["removed"] == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--clean", "--merge", "x"], "Give only one"),
        (["--clean", "--retune"], "race nothing"),
        (["--kernel", "twice"], "go with --import"),
        (["--import", "x"], "needs --kernel"),
        (["--import", "x", "--kernel", "twic"], "Did you mean 'twice'"),
        (["--import", "x", "--kernel", "twice", "--param", "T"], "NAME=VALUE"),
        (["--budget", "0"], "--budget"),
    ],
)
def test_bad_usage_is_explained(app, words, message):
    assert message in app.fails("tune", *words, status=2)
