"""`jit`, fallbacks and the miss log."""

import json
import shutil
import subprocess
import sys

import pytest

import kbundle
from kbundle.model.devices import find_device
from kbundle.model.requests import Request, parse_miss_log
from kbundle.recording import misses
from tests.runtime.probes import RECIPE, on_threads


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setenv("KBUNDLE_MISS_LOG", str(tmp_path / "misses.jsonl"))
    return tmp_path / "misses.jsonl"


def lines(log):
    return list(map(json.loads, log.read_text().splitlines())) if log.exists() else []


@pytest.mark.usefixtures("cold_cache")
def test_jit_compiles_only_what_is_called_once_and_then_finds_it_cached(folder, double):
    kernels, x = kbundle.jit(folder / "kbundle.toml"), kbundle.empty(1000)
    assert kernels.stats.compiles == 0
    on_threads(lambda _: kernels["scale"].warm(kbundle.meta(1000), 1.0, 1000), 4)
    kernels["scale"](x, 1.0, 1000)
    assert (kernels.stats.compiles, kernels.stats.loads) == (1, 1)
    kernels["tally"].specialize(STEP=1)()
    assert kernels.stats.compiles == 2
    again = kbundle.jit(folder)
    again["scale"](x, 1.0, 1000)
    assert again.stats.compiles == 0
    assert double.launches[0] == double.launches[2]


def test_jit_uses_what_the_build_compiled_and_the_tuned_winners(folder, pruned, double):
    kernels, x = kbundle.jit(folder), kbundle.empty(8)
    for n in (64, 1024):
        kernels["scale"](x, 1.0, n)
        assert kernels["scale"].resolve(x, 1.0, n) == kbundle.load(pruned)["scale"].resolve(x, 1, n)
    assert [launch.block[0] for launch in double.launches] == [64, 256]
    assert kernels.stats.compiles == 0


def test_jit_loads_a_cached_module_once_for_all_its_candidates(folder, double):
    kernels = kbundle.jit(folder)
    for threads in (64, 128, 256, 512, 1024):
        for kind in ("float", "int", "double"):
            kernels["scale"].specialize(T=kind, THREADS=threads)(None, 1.0, 8)
    assert len(double.loaded) == len(set(double.loaded))


def test_jit_skips_a_candidate_that_does_not_compile_and_can_say_why(project, double):
    recipe = """
        name = "fussy"
        targets = ["sm_90"]
        [kernels.k]
        source = "k.cu"
        entry = "k<{N}>"
        tune = { N = [1, 2] }
        grid = [1]
        block = ["N"]
    """
    source = 'template <int N> __global__ void k() { static_assert(N > 1, "too few"); }'
    kernels = kbundle.jit(project.write({"kbundle.toml": recipe, "k.cu": source}).folder)
    kernels["k"]()
    assert double.launches[0].block == (2, 1, 1)
    with pytest.raises(kbundle.KernelMissingError, match="too few"):
        kernels["k"].specialize(N=1)()


def test_jit_keeps_to_its_recipe_after_a_change_of_folder(tmp_path, monkeypatch, double):
    monkeypatch.chdir(shutil.copytree(RECIPE, tmp_path / "recipe"))
    kernels = kbundle.jit()
    monkeypatch.chdir(tmp_path)
    kernels["amplify"](None)
    assert double.launches[0].function == "amplify"


FORKING = """
import os, sys, kbundle
kernels = kbundle.jit(sys.argv[1])
with kbundle.dry_run("h100"):
    kernels["amplify"](None)
    if not (child := os.fork()):
        kernels["amplify"].specialize(OFFSET=1)(None)
        sys.exit(kernels.stats.compiles)
    print(os.waitstatus_to_exitcode(os.wait4(child, 0)[1]))
    kernels["amplify"].specialize(OFFSET=2)(None)
print(kernels.stats.compiles)
"""


@pytest.mark.usefixtures("cold_cache")
def test_jit_compiles_on_both_sides_of_a_fork(folder):
    command = [sys.executable, "-c", FORKING, folder]
    assert subprocess.check_output(command, text=True, timeout=120).split() == ["2", "2"]


@pytest.mark.parametrize("last", ["everything", "jit"])
def test_a_miss_goes_down_the_chain_of_fallbacks(pruned, everything, folder, double, last):
    end = kbundle.jit(folder) if last == "jit" else kbundle.load(everything)
    middle = kbundle.load(pruned, fallback=end)
    kernels = kbundle.load(pruned, fallback=middle)
    kernels["scale"](kbundle.empty(8), 1.0, 8)
    assert end.stats.loads == 0
    for _ in range(2):
        kernels["scale"](kbundle.empty(8, "float64"), 1.0, 8)
        kernels["unshipped"](3)
    assert [launch.function[:10] for launch in double.launches[1:]] == ["_Z5scaleId", "bare"] * 2
    assert [library.stats.misses for library in (kernels, middle, end)] == [2, 2, 0]
    assert (kernels.stats.loads, middle.stats.loads) == (1, 0)


def test_evicting_from_a_fallback_unloads_what_its_user_had_remembered(pruned, everything, double):
    kernels = kbundle.load(pruned, fallback=(fallback := kbundle.load(everything)))
    kernels["unshipped"](1)
    assert (fallback.clear(), double.loaded) == (1, [])
    kernels["unshipped"](1)
    assert (len(double.launches), fallback.stats.loads) == (2, 2)


def test_a_miss_in_every_library_raises_and_a_bad_argument_is_no_miss(pruned, everything, double):
    kernels = kbundle.load(pruned, fallback=kbundle.load(everything))
    with pytest.raises(kbundle.ArgumentError):
        kernels["scale"](kbundle.empty(8), "1", 8)
    assert kernels.stats.misses == 0
    with pytest.raises(kbundle.KernelMissingError, match="T=int16_t"):
        kernels["scale"](kbundle.empty(8, "int16"), 1.0, 8)
    with pytest.raises(kbundle.UsageError, match="takes a library"):
        kbundle.load(pruned, fallback=everything)


def test_a_miss_is_logged_once_as_the_values_that_expressions_read(log, pruned, double):
    kernels = kbundle.load(pruned)
    for _ in range(2):
        with pytest.raises(kbundle.KernelMissingError):
            kernels["scale"].specialize(THREADS=512)(kbundle.empty(8, "float64"), 1.5, 7)
    (line,) = lines(log)
    assert (line["bundle"], line["kernel"], line["reason"]) == ("probes", "scale", "miss")
    assert line["specialize"] == {"THREADS": 512}
    assert line["values"] == {"n": 7, "x.dtype": "float64"}
    assert line["device"]["name"] == "NVIDIA H100 80GB HBM3"
    ((_, _, request),) = parse_miss_log(log.read_text(), log)
    assert request.facts == line["values"]


def test_an_unrecorded_bucket_is_served_and_logged_and_a_recorded_one_is_not(log, pruned, double):
    kernels, x = kbundle.load(pruned), kbundle.empty(8)
    for n in (1000, 2000, 2001, 64):
        kernels["scale"](x, 1.0, n)
    assert [(line["reason"], line["values"]["n"]) for line in lines(log)] == [
        ("unrecorded bucket", 2000)
    ]
    assert len(double.launches) == 4


def test_a_miss_that_a_fallback_serves_is_still_logged(log, pruned, everything, double):
    kbundle.load(pruned, fallback=kbundle.load(everything))["row"](kbundle.empty((1, 200)))
    assert [line["values"] for line in lines(log)] == [{"x.shape": [1, 200]}]


def test_a_log_that_cannot_be_written_warns_and_the_launch_goes_on(log, pruned, double):
    log.mkdir()
    with pytest.warns(RuntimeWarning, match="KBUNDLE_MISS_LOG: cannot write"):
        kbundle.load(pruned)["scale"](kbundle.empty(8), 1.0, 8)
    assert len(double.launches) == 1


def test_a_full_log_says_so_once_and_takes_no_more(log, monkeypatch):
    monkeypatch.setattr(misses, "_MAX_LINES", 2)
    full = misses.MissLog(str(log), "app")
    with pytest.warns(RuntimeWarning, match="miss-log-full") as warned:  # noqa: PT031
        for kernel in "abc":
            full.missed(Request(kernel, find_device("h100")), kbundle.Error())
    assert (len(warned), len(lines(log))) == (1, 2)
