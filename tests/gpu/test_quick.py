"""With no GPU: each comparison of the first stage can fail, and a failure is written down."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from kbundle.model.devices import find_device
from tests.gpu import checks, comparisons, quick
from tests.gpu.program import Program
from tests.project import ROOT


def trace(**changes):
    fields = json.loads((ROOT / "tests/formats/v2/trace.json").read_text())
    fields["captured"]["launches"][0].update(changes.pop("launch", {}))
    return fields | changes


def test_traces_may_differ_in_their_counts():
    real = trace(on_device=True, launch={"count": 9, "raced": True})
    comparisons.same_candidates(trace(), real, ["fill"], {})


@pytest.mark.parametrize(
    ("dry", "real", "kernel", "message"),
    [
        ({"launch": {"hash": "0"}}, {}, "fill", r"only dry: \['kernels.fill'\]"),
        ({"captured": {"launches": [], "sources": {}}}, {}, "fill", r"only real: \['kernels"),
        ({}, {"captured": {"launches": [], "sources": {}}}, "fill", r"only real: \[\]"),
        ({"on_device": True}, {}, "fill", "made on a GPU"),
        ({}, {"on_device": False}, "fill", "made in a dry run"),
        ({}, {"device": {}}, "fill", "real on"),
        ({}, {}, "gate", "neither trace has gate"),
    ],
)
def test_traces_that_differ_or_prove_nothing_fail(dry, real, kernel, message):
    with pytest.raises(AssertionError, match=message):
        comparisons.same_candidates(trace(**dry), trace(**{"on_device": True} | real), [kernel], {})


def test_outputs_pass_within_the_tolerance():
    served, stock = {"y": np.array([1.5, 100])}, {"y": np.array([1.0, 100])}
    comparisons.same_outputs(served, stock, 0.01, details := {})
    assert details == {"errors": {"y": 0.005}}


@pytest.mark.parametrize(
    ("served", "stock", "message"),
    [
        ([1.0, 2.1], [1.0, 2.0], "errors over"),
        ([0.0, 0.0], [1e-9, 2e-9], "errors over"),
        ([1.0], [1.0, 1.0], "served {"),
        ([0.0], [0.0], "all zeros"),
        ([np.nan], [1.0], "served y is not finite"),
        ([np.inf], [np.inf], "stock y is not finite"),
    ],
)
def test_outputs_that_differ_or_prove_nothing_fail(served, stock, message):
    with pytest.raises(AssertionError, match=message):
        comparisons.same_outputs({"y": np.array(served)}, {"y": np.array(stock)}, 0.01, {})


def test_outputs_that_a_stale_one_would_match_prove_nothing():
    stock = {"first": np.array([1.0, 2.0]), "second": np.array([1.0, 2.01])}
    with pytest.raises(AssertionError, match="first would pass for second"):
        comparisons.same_outputs(stock, stock, 0.01, {})


RACE = {
    "winner": {"tune": {"STEPS": 50_000}, "time_us": 100},
    "default": {"tune": {"STEPS": 800_000}, "time_us": 1600},
    "disqualified": [],
    "unreached": 0,
}


@pytest.mark.parametrize(
    ("results", "count", "message"),
    [
        ([], 1, "0 races"),
        ([RACE | {"winner": RACE["default"]}], 1, "the winner is"),
        ([RACE | {"default": RACE["winner"]}], 1, "1.0 times as long"),
        ([RACE | {"disqualified": [{}]}], 1, "disqualified"),
        ([RACE | {"unreached": 1}], 1, "untried"),
        ([RACE], 20, "20 launches"),
    ],
)
def test_a_race_that_went_wrong_fails(results, count, message):
    comparisons.fastest_won({"results": [RACE]}, 1, {})
    with pytest.raises(AssertionError, match=message):
        comparisons.fastest_won({"results": results}, count, {})


def test_a_check_is_on_file_while_it_runs_and_after_it_fails(tmp_path):
    def written():
        return json.loads((tmp_path / "quick.json").read_text())["tests"]["check[eager]"]

    def check(program, details):
        details["meanwhile"] = written()["outcome"]
        raise KeyError("traces")

    quick.Results(tmp_path / "quick.json").run(check, SimpleNamespace(name="eager"))
    assert written()["outcome"] == "failed"
    assert written()["details"] == {"meanwhile": "unfinished"}
    assert "KeyError" in written()["error"]


def hangs(program, details):
    program.run("stock", "-c", "import time; time.sleep(60)")


def crashes(program, details):
    program.run("stock", "-c", "import os; os.kill(os.getpid(), 9)")


def is_skipped(program, details):
    raise checks.Skipped("There is no nvcc.")


def passes(program, details):
    details["ran"] = True


def run_plans(folder, *plans, limit=60):
    results = quick.Results(folder / "quick.json")
    quick.run_checks(results, plans, find_device("h100"), folder, limit)
    return quick.verdict(results), json.loads((folder / "quick.json").read_text())["tests"]


def test_a_hang_fails_the_stage_and_stops_no_other_check(tmp_path):
    plans = checks.Plan("eager", [hangs, passes]), checks.Plan("race", [passes], is_timed=True)
    verdict, tests = run_plans(tmp_path, *plans, limit=0.2)
    assert verdict == "1 of 3 checks failed."
    assert "time limit" in tests["hangs[eager]"]["error"]
    assert tests["passes[eager]"]["details"] == tests["passes[race]"]["details"] == {"ran": True}


def test_a_crash_fails_the_stage_and_stops_no_other_check(tmp_path):
    verdict, tests = run_plans(tmp_path, checks.Plan("eager", [crashes, passes]))
    assert verdict == "1 of 2 checks failed."
    assert "status -9" in tests["crashes[eager]"]["error"]
    assert tests["passes[eager]"]["outcome"] == "passed"


def test_a_skip_has_its_reason_and_skips_alone_are_no_pass(tmp_path):
    verdict, tests = run_plans(tmp_path, checks.Plan("eager", [is_skipped, passes]))
    assert (verdict, tests["is_skipped[eager]"]["error"]) == (None, "There is no nvcc.")
    assert run_plans(tmp_path, checks.Plan("eager", [is_skipped]))[0] == "No check ran."


def test_the_extension_is_skipped_without_nvcc(tmp_path, monkeypatch):
    monkeypatch.setenv("KBUNDLE_NVCC", "")
    program = Program("extension", tmp_path, find_device("h100"), 60)
    with pytest.raises(checks.Skipped, match="CUDA toolkit"):
        checks.shipped_library_computes_what_a_built_one_does(program, {})


def test_the_stage_fails_where_it_cannot_run_and_replaces_earlier_results(tmp_path):
    (path := tmp_path / "quick.json").write_text('{"outcome": "passed"}')
    command = [sys.executable, "-S", "-m", "tests.gpu.quick", path]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": ""})
    results = json.loads(path.read_text())
    assert (done.returncode, results["outcome"]) == (1, "failed")
    assert "lacks torch, triton, click" in results["error"]
