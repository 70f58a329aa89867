"""A program's own CuTe DSL kernels. The oracle is stock CuTe DSL."""

import pytest

from tests.extras.dsl.conftest import PROGRAMS

HELPER = "def shaped(x):\n    return x * x\n"
ROUTES = PROGRAMS / "routes.py"


@pytest.fixture
def routes(shipped):
    return shipped(ROUTES, "host_code = true", ["h100", "b200"], helper_py=HELPER)


def cute_launches(run):
    return [launch for launch in run.launches if "scale_each" in launch.name]


@pytest.mark.parametrize("device", ["h100", "b200"])
def test_every_route_is_served_with_stock_code_and_no_compiler(routes, device):
    stock, served = routes.stock(device=device), routes.served(device=device)
    assert (stock.compiled, served.compiled) == (True, False)
    assert len(cute_launches(stock)) == 3
    assert cute_launches(served) == cute_launches(stock)


def test_only_what_is_launched_ships_and_what_nothing_captures_is_named(routes):
    assert routes.report["prune"]["candidates"] == 3 * 2
    (left,) = routes.report["replay"]["uncaptured"]
    assert left["kernel"].startswith("twice_")
    assert "jiterator" in left["cause"]
    missed = routes.served("idle", status=1).printed
    assert "has no main.scale with threads=4 for sm_90a" in missed


def test_another_helper_global_or_target_is_a_miss_that_a_log_repairs(routes):
    assert "has nothing" in routes.served(device="a100", status=1).printed
    assert "the traced module differs" in routes.served(OFFSET="2", status=1).printed
    routes.edit("helper.py", "x * x", "x + x")
    logged = routes.served(flags=["--host-code"], KBUNDLE_MISS_LOG="misses.jsonl")
    assert logged.compiled
    (routes / "helper.py").rename(routes / "away.py")
    routes.json("prune", "--trace", "misses.jsonl")
    (routes / "away.py").rename(routes / "helper.py")
    served = routes.served()
    assert (served.compiled, cute_launches(served)) == (False, cute_launches(logged))


def test_without_consent_it_is_a_miss_and_check_looks_in_the_index(routes):
    assert "pass --host-code" in routes.served(flags=["--on-miss", "error"], status=1).printed
    routes.edit("kbundle.toml", ", 'b200'", "")
    assert not routes.json("check")["misses"]
    only = ["--on-miss", "error", "--only", "other.*"]
    assert routes.served(flags=only).compiled


def test_without_host_code_the_report_names_the_kernel_and_the_key(app):
    error = app.of(ROUTES, "", helper_py=HELPER).fails("ship")
    assert "leaves out main.scale" in error
    assert "`host_code = true`" in error


def test_a_warm_cache_hides_nothing_and_gains_nothing_and_outputs_are_made_up(app, monkeypatch):
    cache = app.of(ROUTES, helper_py=HELPER) / "cache"
    app.edit("main.py", "float(os.getpid())", "2.0")
    app.stock(CUTE_DSL_CACHE_DIR=str(cache))
    warm = sorted(cache.rglob("*"))
    monkeypatch.setenv("CUTE_DSL_CACHE_DIR", str(cache))
    done = app.run("replay", "--tolerate", "readback", "--", "python", "main.py", "read", "idle")
    assert "4 candidates" in done.stdout
    assert done.output.count("DryRunError") == 3
    assert sorted(cache.rglob("*")) == warm != []


def test_an_object_from_a_librarys_own_cache_is_named_unless_this_replay_compiled_it(app):
    app.of(PROGRAMS / "own_cache.py")
    assert not app.json("replay", "--writes", app / "kept")["uncaptured"]
    (left,) = app.json("replay")["uncaptured"]
    assert "bump_each" in left["kernel"]
    assert "kept/warm.o" in left["cause"]
