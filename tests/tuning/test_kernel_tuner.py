"""`tune --import`, on made-up files in the layout of Kernel Tuner 1.5's cache."""

import json

import pytest

from tests.double import H100
from tests.tuning.stage import arrays, variant

ENTRIES = [
    {"V": 1, "time": 0.04, "times": [0.04, 0.04]},
    {"V": 2, "time": "CompilationFailedConfig"},
    {"V": 3, "time": 0.01, "times": [0.008, 0.009, 0.010, 0.011, 0.012]},
    {"V": 4, "time": 0.001, "__error__": "RuntimeFailedConfig"},
]


def cache(app, entries=ENTRIES, keys=("V",), device=H100.name, closed=True):
    head = json.dumps({"device_name": device, "tune_params_keys": keys, "objective": "time"})
    lines = [f'"{",".join(str(e[k]) for k in keys)}": {json.dumps(e)},' for e in entries]
    text = "\n".join([f'{head[:-1]},\n"cache": {{', *lines])
    app.write({"cache.json": text.removesuffix(",") + "}\n}" if closed else text})
    return "tune", "--import", "cache.json", "--kernel", "twice"


@pytest.mark.parametrize("closed", [True, False])
def test_fastest_successful_configuration_wins_in_microseconds(app, closed):
    app.run(*cache(app, closed=closed), "--bucket", 64)
    [result] = app.results()
    assert result["winner"] == {"tune": {"V": 3}, "time_us": 10, "spread_us": 1}
    assert (
        result["default"]
        == result["runner_up"]
        == {"tune": {"V": 1}, "time_us": 40, "spread_us": 0}
    )
    assert (result["device"]["name"], result["target"], result["code"]) == (
        H100.name,
        "sm_90",
        None,
    )


def test_imported_winner_ships_and_is_not_raced_again(app, tuned, double):
    app.run(*cache(app), "--bucket", 64)
    tuned([1, 30, 10, 20])(*arrays(64))
    assert list(map(variant, double.launches)) == [3]
    app.run("ship", "--require-tuned")
    assert app.shipped() == [("sm_90", 3)]


def test_faster_configuration_that_the_recipe_lacks_is_pointed_out(app):
    words = cache(app, [*ENTRIES, {"V": 8, "time": 0.005}])
    assert "V=8 was faster still" in app.run(*words, "--bucket", 64).stdout
    assert app.winners() == [(64, 3)]


def test_names_params_and_device_can_be_mapped(app):
    app.edit("kbundle.toml", "tune = ", "params = { FAST = [false, true] }\ntune = ")
    app.add_target("sm_80")
    rows = [(1, 0, 0.1), (2, 1, 0.2), (3, 1, 0.3)]
    entries = [{"items": v, "FAST": fast, "time": time} for v, fast, time in rows]
    words = [*cache(app, entries, ("items", "FAST"), "Some Card"), "--bucket", 64]
    for fix in (["--device", "a100"], ["--rename", "items=V"], ["--param", "FAST=true"]):
        assert fix[0] in app.fails(*words, status=2)
        words += fix
    app.run(*words)
    [result] = app.results()
    assert (result["params"], result["target"]) == ({"FAST": True}, "sm_80")
    assert app.winners() == [(64, 2)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "values of pow2(n)"),
        (["--bucket", "64,64"], "values of pow2(n)"),
        (["--bucket", "n=64"], "just the values"),
        (["--bucket", 100], "not a power of two"),
        (["--bucket", 64, "--param", "V=7"], "measured nothing with V=7"),
        (["--bucket", 64, "--param", "W=7"], "unknown parameter 'W'"),
        (["--bucket", 64, "--device", "t4"], "Add sm_75"),
    ],
)
def test_request_that_does_not_fit_is_refused(app, words, message):
    assert message in app.fails(*cache(app), *words, status=2)
    assert not (app / "tuning.json").exists()


@pytest.mark.parametrize(
    ("entries", "message"),
    [([], "no configuration with a `time`"), ([{"V": 8, "time": 1}], "Add their values to `tune`")],
)
def test_cache_without_a_usable_configuration_is_refused(app, entries, message):
    assert message in app.fails(*cache(app, entries, closed=False), "--bucket", 64)


@pytest.mark.parametrize("text", ["", "[]", "V,time\n1,0.1", '{"cache": {"1": 2}}'])
def test_other_file_is_refused(app, text):
    words = cache(app)
    app.write({"cache.json": text})
    assert "cache.json: not a valid Kernel Tuner cache" in app.fails(*words, "--bucket", 64)
