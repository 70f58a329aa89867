"""Every stage, on a JIT that kbundle has never heard of. The oracle is that JIT by itself."""

import json
import shutil

from tests.double import H100
from tests.formats.test_formats import V3
from tests.jits.conftest import release_of

CALLS = """
    for n, block in eval(sys.argv[1]) if sys.argv[1:] else [(64, 32), (7, 32), (64, 32)]:
        fill(X, n, BLOCK=block)
"""
TUNED = """
    if os.environ.get("CLOCK"):
        from tests.double import Double
        Double.attach().on_launch = lambda launch: {32: 30, 64: 10}[launch.block[0]]
    configs = [{"BLOCK": block} for block in (2000, 32, 64)]
    toy.Tuned(fill, configs, lambda config: -config["BLOCK"])(1, X, 128)
"""


def shipped(app):
    listed = app.json("inspect", "app.kbundle")["candidates"]
    return sorted((item["params"]["n"], item["params"]["BLOCK"], item["target"]) for item in listed)


def test_what_is_launched_ships_and_is_served_as_the_jit_would_compile_it(app, cold_cache):
    report = app.program(CALLS).json("ship")
    assert (report["build"]["compiled"], report["build"]["cached"]) == (2, 0)
    assert (report["replay"]["traces"][0]["launches"], report["check"]["launches"]) == (3, 3)
    assert shipped(app) == [("i32", 32, "sm_90"), ("i32:16", 32, "sm_90")]
    assert app.served() == (app.stock(), "")


def test_a_miss_follows_on_miss_fails_check_and_is_added_from_its_log(app):
    app.program(CALLS.replace("(64, 32)", "(9, 32)")).json("ship")
    calls, log = [(64, 32), (7, 64)], app / "misses.jsonl"
    error = app.served(calls, status=1, KBUNDLE_MISS_LOG=str(log))
    assert "no toy.fill with BLOCK=64 for sm_90 (the nearest has BLOCK=32)" in error
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert [(line["reason"], line["version"]) for line in lines] == [
        ("fewer assumptions", 4),
        ("miss", 4),
    ]
    launches, printed = app.served(calls, on_miss="compile")
    assert (launches[1], printed.count("Toy compiles instead")) == (app.stock(calls)[1], 1)
    report = json.loads(
        app.run("check", "--json", "--", "python", "main.py", calls, status=1).stdout
    )
    ((miss,), (inexact,)) = report["misses"], report["approximate"]
    assert (miss["file"], miss["line"]) == ("main.py", 12)
    assert miss["message"].startswith(miss["cause"] + "\nLaunch it")
    assert inexact["message"] == "toy.fill with n=i32:16 runs code for n=i32."
    assert app.json("prune", "--trace", log)["candidates"] == 3
    assert app.served(calls) == (app.stock(calls), "")


def test_an_edit_is_a_miss_and_makes_the_trace_stale(app):
    app.program(CALLS).json("ship")
    app.edit("main.py", "+ BLOCK", "- BLOCK")
    assert "has toy.fill from other source: its text differs." in app.served(status=1)
    assert "was made before main.py changed" in app.fails("prune")


def test_an_autotuner_ships_every_config_until_it_is_tuned_and_then_its_winner(app):
    report = app.program(TUNED).json("ship")
    assert [name["bucket"] for name in report["prune"]["untuned"]] == [{"key": 1}]
    assert "main.py:9: " in report["build"]["failed"][0]["message"]
    assert [block for _, block, _ in app.served()[0]] == [32, 64, 64]
    (result,) = app.json("tune", gpus=[H100], CLOCK="1")["results"]
    assert (result["jit"], result["winner"]["tune"]) == ("toy", {"BLOCK": 64})
    assert "tuning.json has BLOCK=64" in app.json("check", status=1)["changed"][0]["message"]
    app.json("ship", "--require-tuned")
    assert (shipped(app), len(app.served()[0])) == ([("i32:16", 64, "sm_90")], 1)
    app.edit("main.py", "+ BLOCK", "- BLOCK")
    assert "1 stale" in app.fails("ship", "--require-tuned")


def test_one_jits_version_never_voids_anothers_kernels(app):
    body = """
        fill(X, 64, BLOCK=32)
        twin.Kernel("fill", TEXT)(X, 64, BLOCK=64)
    """
    app.program(body).json("ship")
    app.write(release_of("twin", "1.1"))
    launches, printed = app.served(on_miss="compile")
    assert launches == app.stock()
    assert printed.count("compiles instead") == 1
    assert "main.py:12" in printed
    assert "compiled by Toy 1.0, and this is Toy 1.1" in printed


def test_a_collection_sees_captured_launches(app):
    body = """
        import kbundle
        fill(X, 64, BLOCK=32)
        with kbundle.record() as recording:
            fill(X, 64, BLOCK=32)
        fill(X, 7, BLOCK=32)
        print(*recording.hashes, file=sys.stderr)
    """
    app.program(body).json("ship")
    hashes = {c["params"]["n"]: c["hash"] for c in app.json("inspect", "app.kbundle")["candidates"]}
    assert app.served()[1].split() == [hashes["i32:16"]]


def test_a_release_that_is_not_supported_or_lacks_a_name_is_left_whole_and_named(app, site):
    app.program(CALLS).json("ship")
    listed = app.json("doctor", "--patches")["patches"]
    own = "Kernel.build", "Tuned.__call__", "Tuned.entrants", "generate", "pads", "write_plan"
    assert listed["jits.toy"] == [f"toy.{name}" for name in own]
    for old, new, cause in [
        ('"1.0"', '"2.0"', "this is Toy 2.0, and kbundle supports Toy 1.0 to 1.9"),
        ("build", "make", "'Kernel' has no attribute 'build'"),
        ("entrants", "rivals", "kbundle needs toy.Tuned.entrants"),
    ]:
        app.write({"toy.py": (site / "toy.py").read_text().replace(old, new)})
        launches, printed = app.served(on_miss="compile")
        assert (len(launches), cause in printed) == (3, True)
    report = app.json("doctor", "--patches")
    assert ("jits.toy" in report["patches"], cause in " ".join(report["notes"])) == (False, True)


def test_the_files_of_version_3_still_serve_and_prune(app):
    shutil.copytree(V3, app.folder, dirs_exist_ok=True)
    assert [block for _, block, _ in app.served()[0]] == [64]
    app.json("prune", "--trace", "trace.json", "--trace", "misses.jsonl")
    assert shipped(app) == [("i32", 16, "sm_90"), ("i32", 64, "sm_90"), ("i32:16", 64, "sm_90")]
