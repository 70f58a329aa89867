"""What the first stage on a GPU asserts. Evidence that would make a comparison empty fails it."""

import itertools

import numpy as np


def same_candidates(dry, real, kernels, details):
    """Compare two traces, but not their counts: a real autotuner launches each config often."""
    assert not dry["on_device"], "the dry trace was made on a GPU"
    assert real["on_device"], "the real trace was made in a dry run"
    assert dry["device"] == real["device"], f"dry on {dry['device']}, real on {real['device']}"
    ours, theirs = _candidates(dry), _candidates(real)
    only_dry = [ours[key] for key in sorted(ours.keys() - theirs.keys())]
    only_real = [theirs[key] for key in sorted(theirs.keys() - ours.keys())]
    details.update(dry=len(ours), real=len(theirs), only_dry=only_dry, only_real=only_real)
    assert not only_dry + only_real, f"only dry: {_names(only_dry)}; only real: {_names(only_real)}"
    for kernel in kernels:
        assert any(kernel in name for name, *_ in theirs), f"neither trace has {kernel}"


def same_outputs(served, stock, tolerance, details):
    """Compare two sets of arrays by name. `tolerance` is a share of an array's largest magnitude.

    Zeros therefore always have an error of 1. An output that is left over from another step fails
    too, since no two stock arrays may be alike.
    """
    assert stock, "the stock run saved nothing"
    forms = [{name: (x.shape, x.dtype) for name, x in run.items()} for run in (served, stock)]
    assert forms[0] == forms[1], f"served {forms[0]}, stock {forms[1]}"
    errors = details["errors"] = {}
    for name, expected in stock.items():
        assert np.isfinite(expected).all(), f"the stock {name} is not finite"
        assert expected.any(), f"the stock {name} is all zeros"
        assert np.isfinite(served[name]).all(), f"the served {name} is not finite"
        errors[name] = _error(served[name], expected)
    for (name, first), (other, second) in itertools.permutations(stock.items(), 2):
        alike = first.shape == second.shape and _error(first, second) <= 2 * tolerance
        assert not alike, f"the stock {name} would pass for {other}"
    wrong = {name: error for name, error in errors.items() if error > tolerance}
    assert not wrong, f"errors over {tolerance}: {wrong}"


def fastest_won(report, count, details):
    """Check what `tune` reports of programs/race.py, and the count that the program ended with."""
    details.update(report, count=count)
    assert len(report["results"]) == 1, f"there were {len(report['results'])} races"
    (result,) = report["results"]
    assert not result["disqualified"], f"disqualified: {result['disqualified']}"
    assert not result["unreached"], "the budget left configs untried"
    winner, default = result["winner"], result["default"]
    assert winner["tune"]["STEPS"] == 50_000, f"the winner is {winner}"
    ratio = default["time_us"] / winner["time_us"]
    assert 8 < ratio < 32, f"16 times the work took {ratio:.1f} times as long"
    assert count == 1, f"the program saw the effect of {count} launches"


def _error(found, expected):
    return float(np.abs(found - expected).max() / np.abs(expected).max())


def _candidates(trace):
    sources = trace["captured"]["sources"]
    return {
        (item["kernel"], item["hash"], item["source"]): item | sources[item["source"]]
        for item in trace["captured"]["launches"]
    }


def _names(candidates):
    return sorted({item["kernel"] for item in candidates})
