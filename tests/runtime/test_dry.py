"""Dry runs and `record`."""

import sys
from functools import partial

import numpy as np
import pytest

import kbundle
from tests.double import A100, H100
from tests.runtime.probes import Interface, on_threads


def test_a_dry_run_resolves_checks_and_records_and_never_calls_the_driver(kernels, double):
    with kbundle.dry_run("sm_90"), kbundle.record() as launched:
        assert kbundle.is_dry_run()
        weights = kbundle.empty((70_000, 1_000_000))
        kernels["scale"](weights, 1.0, 1000)
        kernels["scale"](kbundle.to_device(np.ones(4, "float32")), 1.0, 1000)
        kernels.set_global("gain", 2)
        kbundle.graph([kernels["amplify"].prepare(weights)])()
        with pytest.raises(kbundle.ArgumentError, match="'factor'"):
            kernels["scale"](weights, 1e39, 1000)
        assert kernels.clear() == 2
    assert not kbundle.is_dry_run()
    assert launched.hashes == {
        kbundle.Candidate("scale", {"T": "float", "THREADS": 256}).hash,
        kbundle.Candidate("amplify", {"OFFSET": 0}).hash,
    }
    assert not double.calls


def test_the_same_call_is_dropped_inside_a_dry_run_and_launched_outside(kernels, double):
    for launched in (1, 2):
        with kbundle.dry_run("h100"):
            kernels["amplify"](None)
        kernels["amplify"](None)
        assert len(double.launches) == launched


def test_a_dry_run_that_ends_during_a_call_does_not_swallow_later_calls(kernels, double):
    run = kbundle.dry_run("h100")

    def end_it(frame, event, argument):
        """As another thread might, between resolving the call and remembering it."""
        if event == "return" and frame.f_code.co_name == "announce":
            run.__exit__(None, None, None)

    run.__enter__()
    sys.setprofile(end_it)
    try:
        with pytest.raises(kbundle.DryRunError):
            kernels["amplify"](None)
    finally:
        sys.setprofile(None)
    kernels["amplify"](None)
    assert len(double.launches) == 1


def test_dry_runs_nest_and_one_thread_cannot_end_anothers(kernels):
    def visit(_):
        inherited = kernels["hungry"].resolve().params["KIB"]
        with kbundle.dry_run("l4"):
            return inherited, kernels["hungry"].resolve().params["KIB"]

    with kbundle.dry_run("a100"):
        assert on_threads(visit) == [(100, 16)]
        with kbundle.dry_run("h100"):
            assert kernels["hungry"].resolve().params["KIB"] == 200
        assert kernels["hungry"].resolve().params["KIB"] == 100


def test_reading_back_in_a_dry_run_raises(kernels):
    with kbundle.dry_run("h100"):
        x = kbundle.empty(1)
        for read in (x.to_numpy, lambda: np.asarray(x), lambda: bool(x)):
            with pytest.raises(kbundle.DryRunError, match="no results to read back"):
                read()
        with pytest.raises(kbundle.DryRunError):
            kernels.get_global("counter")
    with pytest.raises(kbundle.DryRunError, match="has no contents"):
        x.to_numpy()


def test_a_dry_run_refuses_real_arrays_launches_and_graphs(kernels, double):
    x = kbundle.empty(1)
    foreign, launch = Interface(x), kernels["amplify"].prepare(x)
    graph = kbundle.graph([launch])
    for array in (x, foreign):
        kernels["amplify"](array)
    with kbundle.dry_run("h100"):
        for array in (x, foreign):
            with pytest.raises(kbundle.DryRunError, match=r"'x' is real device.*--on-device"):
                kernels["amplify"](array)
        for submit in (launch, graph):
            with pytest.raises(kbundle.DryRunError, match="prepared for a real GPU"):
                submit()
    assert len(double.launches) == 2


def test_what_a_dry_run_prepared_raises_after_it_and_does_not_pass_for_work(kernels):
    with kbundle.dry_run("h100"):
        graph = kbundle.graph([launch := kernels["bump"].prepare()])
    for submit in (launch, graph):
        with pytest.raises(kbundle.DryRunError, match="dry run that has ended"):
            submit()


def test_an_unknown_device_is_shown_the_known_ones():
    with pytest.raises(kbundle.UsageError, match=r"cards are .* h100,"), kbundle.dry_run("h1000"):
        pass


def test_collections_nest_and_overlap_and_see_only_their_own_time(kernels):
    amplifiers = [kernels["amplify"].specialize(OFFSET=offset) for offset in range(3)]
    a, b, c = (amplify.resolve(None).hash for amplify in amplifiers)
    for amplify in amplifiers:
        amplify(None)
    first, second = kbundle.record(), kbundle.record()
    early = first.__enter__()
    amplifiers[0](None)
    late = second.__enter__()
    with kbundle.record() as inner:
        amplifiers[1](None)
    first.__exit__(None, None, None)
    amplifiers[2](None)
    second.__exit__(None, None, None)
    amplifiers[0](None)
    assert (early.hashes, inner.hashes, late.hashes) == ({a, b}, {b}, {b, c})
    assert isinstance(early.hashes, frozenset)


def test_a_collection_sees_every_thread_and_device(kernels, double):
    double.reset([H100, A100])
    with kbundle.record() as launched:
        on_threads(lambda n: kernels["scale"](kbundle.empty(64, device=n), 1.0, 64), 2)
    candidates = [kbundle.Candidate("scale", {"T": "float", "THREADS": n}) for n in (64, 128)]
    assert launched.hashes == {candidate.hash for candidate in candidates}


def test_all_that_needs_a_candidate_records_it_but_preload_and_resolve_do_not(kernels):
    bump = kernels["bump"]
    graph = kbundle.graph([launch := bump.prepare()])
    needing = [bump, bump.warm, bump.prepare, launch, graph, lambda: kbundle.graph([launch])]
    for action in [*needing, bump.resolve, kernels.preload]:
        with kbundle.record() as launched:
            action()
        assert launched.hashes == ({bump.resolve().hash} if action in needing else set())


def calls_made_by(action):
    """The names of the Python and C functions that `action` calls."""
    names = set()

    def note(frame, event, function):
        if event in ("call", "c_call"):
            names.add(frame.f_code.co_qualname if event == "call" else function.__qualname__)

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return names


def test_with_no_collection_open_a_launch_hashes_nothing_and_takes_no_lock(kernels):
    x = kbundle.empty(8)
    call = partial(kernels["scale"], x, 1.0, 8)
    cold = calls_made_by(call)
    assert "Candidate.hash" not in cold
    assert "RLock.acquire" in cold
    for action in (call, kernels["scale"].prepare(x, 1.0, 8)):
        names = " ".join(calls_made_by(action)).lower()
        assert not [word for word in ("hash", "sha256", "lock", "acquire") if word in names]
    with kbundle.record():
        assert "Candidate.hash" in calls_made_by(call)
