import math
import runpy
import sys
from pathlib import Path

import pytest

import kbundle

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a recipe's workload.py on the given kernels, and returns what it printed."""

    def run(recipe, kernels, *arguments):
        monkeypatch.setattr(kbundle, "load", lambda path: kernels)
        monkeypatch.setattr(sys, "argv", ["workload.py", *arguments])
        monkeypatch.syspath_prepend(RECIPES / recipe)
        runpy.run_path(str(RECIPES / recipe / "workload.py"), run_name="__main__")
        return capsys.readouterr().out

    yield run
    sys.modules.pop("layer", None)


def test_quickstart_prints_the_sum_it_expects(quickstart, run):
    assert run("quickstart", quickstart) == "Each row sums to 7000 (expected 7000).\n"


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_small_model_gives_finite_output(llm, run, phase):
    printed = run("llm", llm, phase, "--model", "small", "--layers", "2", "--steps", "1")
    assert 0 < float(printed.split()[-1]) < math.inf


def test_prefill_and_decode_each_launch_candidates_that_the_other_does_not(llm_build, run):
    kernels = kbundle.load(llm_build)
    hashes = {}
    for phase in ("prefill", "decode"):
        with kbundle.dry_run("sm_90"), kbundle.record() as launched:
            run("llm", kernels, phase, "--layers", "1")
        hashes[phase] = launched.hashes
    assert hashes["prefill"] - hashes["decode"]
    assert hashes["decode"] - hashes["prefill"]
