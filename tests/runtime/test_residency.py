"""Warming, preloading and eviction."""

import gc

import pytest

import kbundle
from kbundle.bundle.reader import Bundle
from tests.runtime.probes import compiled, on_threads

LOADING = ("cuLibraryLoadData", "cuLibraryGetKernel", "cuKernelGetFunction", "cuFuncLoad")


@pytest.fixture(autouse=True)
def _no_cycle_collection():
    """A lease that only the collector could free would delay an unload without limit."""
    gc.disable()
    yield
    gc.enable()


def launch_amplifiers(kernels):
    """Three candidates, each in a module of its own. Returns their hashes."""
    amplifiers = [kernels["amplify"].specialize(OFFSET=offset) for offset in range(3)]
    for amplify in amplifiers:
        amplify(None)
    return [amplify.resolve(None).hash for amplify in amplifiers]


def test_warm_allocates_and_launches_nothing_and_the_call_then_loads_nothing(kernels, double):
    kernels["scale"].warm(kbundle.meta(1000), 1.0, 1000)
    kernels["vector"].warm(kbundle.meta(8, alignment=4))
    assert (double.launches, double.calls["cuMemAlloc"]) == ([], 0)
    before = [double.calls[name] for name in LOADING]
    assert before == [1, 2, 2, 2]
    kernels["scale"](kbundle.empty(1000), 1.0, 1000)
    kernels["vector"](kbundle.empty(9)[1:])
    assert [double.calls[name] for name in LOADING] == before


def test_warm_checks_placeholders_as_a_call_checks_arrays(kernels):
    with pytest.raises(kbundle.ArgumentError, match="'x' is a strided view"):
        kernels["scale"].warm(kbundle.meta(8, strides=[2]), 1.0, 8)


def test_resolve_loads_nothing(kernels, double):
    candidate = kernels["scale"].resolve(kbundle.meta(1000), 1.0, 1000)
    assert (candidate.kernel, candidate.params) == ("scale", {"T": "float", "THREADS": 256})
    assert candidate.hash not in kernels
    assert double.loaded == []


def test_preload_loads_each_module_of_the_devices_target_once(kernels, pruned, double):
    kernels.preload()
    bundle = Bundle(pruned)
    variants = [variant for variant in bundle.variants() if str(variant.target) == "sm_90"]
    images = [bundle.module(number).image for number in {variant.module for variant in variants}]
    assert sorted(double.loaded) == sorted(images)
    assert all(variant.candidate.hash in kernels for variant in variants)
    launch_amplifiers(kernels)
    assert double.calls["cuFuncLoad"] == len(variants)
    assert kernels.stats == kbundle.Stats(0, len(images), 0, sum(map(len, images)))


def test_evict_says_whether_it_was_resident_and_the_next_call_loads_again(kernels, pruned, double):
    first, second, _ = launch_amplifiers(kernels)
    image, _ = compiled(pruned, "amplify", OFFSET=0)
    before = kernels.stats.resident_bytes
    assert [kernels.evict(first), kernels.evict(first), kernels.evict("0")] == [True, False, False]
    assert (first in kernels, second in kernels) == (False, True)
    assert image not in double.loaded
    assert kernels.stats.resident_bytes == before - len(image)
    launch_amplifiers(kernels)
    assert (kernels.stats.loads, double.launches[3].cubin) == (4, image)


def test_retain_and_clear_count_what_went(kernels, double):
    launch_amplifiers(kernels)
    assert kernels.retain(lambda candidate: candidate.params["OFFSET"] == 1) == 2
    assert double.loaded == [double.launches[1].cubin]
    assert [kernels.clear(), kernels.clear()] == [1, 0]
    assert (double.loaded, kernels.stats.resident_bytes) == ([], 0)


def test_a_predicate_may_use_the_library_from_its_own_thread_or_another(kernels):
    first, *_ = launch_amplifiers(kernels)

    def predicate(candidate):
        kernels.evict(first)
        on_threads(lambda _: kernels["dependent"](1))
        return False

    assert kernels.retain(predicate) == 2
    assert kernels.clear() == 1


def test_eviction_waits_for_work_in_flight(kernels, double):
    launch_amplifiers(kernels)
    kernels.clear()
    assert (double.calls["cuLibraryUnload"], double.violations) == (3, [])


def test_a_module_stays_while_a_sibling_candidate_is_resident(kernels, double):
    kernels["dependent"](1)
    kernels["cooperative"](1)
    assert len(double.loaded) == 1
    assert kernels.evict(kernels["dependent"].resolve(1).hash)
    kernels["cooperative"](1)
    assert (len(double.loaded), kernels.stats.loads) == (1, 1)


@pytest.mark.parametrize("hold", [lambda launch: launch, lambda launch: kbundle.graph([launch])])
def test_a_module_stays_while_a_prepared_launch_or_a_graph_needs_it(kernels, double, hold):
    holder = hold(kernels["amplify"].prepare(None))
    assert kernels.clear() == 1
    holder()
    assert (len(double.launches), len(double.loaded)) == (1, 1)
    del holder
    assert kernels.clear() == 0
    assert double.loaded == []


def test_a_refused_call_does_not_keep_its_module(kernels, double):
    kernels["amplify"](0)
    for refused in (lambda: kernels["amplify"](-1), lambda: kernels["bare"](1)):
        try:
            refused()
        except kbundle.ArgumentError:
            kernels["amplify"](0)
    assert len(double.launches) == 3
    kernels.clear()
    assert double.loaded == []


def test_a_dropped_library_unloads_nothing_behind_its_launches_back(pruned, double):
    kbundle.load(pruned)["amplify"](None)
    gc.collect()
    assert double.calls["cuLibraryUnload"] == 0


@pytest.mark.usefixtures("eager_switching")
def test_threads_that_race_for_a_cold_kernel_load_it_once(kernels, double):
    on_threads(lambda _: kernels["amplify"](None), 8)
    assert len(double.launches) == 8
    assert (double.calls["cuLibraryLoadData"], double.calls["cuFuncLoad"]) == (1, 1)


@pytest.mark.usefixtures("eager_switching")
def test_threads_never_launch_with_each_others_arguments(kernels, double):
    def launch(index):
        for step in range(200):
            kernels["pointers"](index, step, index * step)

    on_threads(launch, 4)
    seen = sorted(tuple(map(launch.integer, range(3))) for launch in double.launches)
    assert seen == [(index, step, index * step) for index in range(4) for step in range(200)]


@pytest.mark.usefixtures("eager_switching")
def test_eviction_beside_launching_threads_loses_no_launch_and_no_module(kernels, double):
    def work(index):
        for _ in range(100):
            kernels["amplify"](None)
            if index % 2:
                kernels.clear()

    on_threads(work, 4)
    kernels.clear()
    assert (len(double.launches), double.loaded) == (400, [])
    assert double.calls["cuLibraryUnload"] == kernels.stats.loads


def test_a_candidate_stands_for_its_hash(kernels):
    call = kbundle.empty(64), 1.0, 64
    candidate = kernels["scale"].resolve(*call)
    assert candidate not in kernels
    kernels["scale"](*call)
    assert candidate in kernels
    assert kernels.retain(lambda resident: resident in kernels) == 0
    assert kernels.evict(candidate)
    assert candidate not in kernels
