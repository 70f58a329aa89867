"""Races in this process, through `jit(tune=True)`. Every time is the double's scripted one."""

import gc
import itertools
import threading
from collections import Counter

import numpy as np
import pytest
from cuda.bindings import driver as cu

import kbundle
from kbundle.model.errors import ArgumentError, TuningError
from tests.double import H100
from tests.tuning.stage import Script, arrays, variant

pytestmark = pytest.mark.filterwarnings("error:kbundle")


def as_bump(app):
    app.edit("kbundle.toml", "twice", "bump")
    app.edit("kbundle.toml", '"x", "y"', '"x"')


def new_stream():
    kbundle.empty(1)
    return int(cu.cuStreamCreate(1)[1])


def test_planted_winner_is_recorded_with_its_rivals_and_its_machine(app, tuned, double):
    tuned([40, 30, 10, 20])(*arrays(50))

    [result] = app.results()
    assert result["winner"] == {"tune": {"V": 3}, "time_us": 10, "spread_us": 0}
    assert result["runner_up"] == {"tune": {"V": 4}, "time_us": 20, "spread_us": 0}
    assert result["default"] == {"tune": {"V": 1}, "time_us": 40, "spread_us": 0}
    assert (result["tune_by"], result["bucket"]) == (["pow2(n)"], [64])
    assert (result["device"]["name"], result["target"]) == (H100.name, "sm_90")
    assert result["driver"] == "CUDA 13.5"
    assert "nvrtc" in result["compiler"].lower()
    assert int(result["code"], 16)
    assert variant(double.launches[-1]) == 3


def test_only_the_first_call_in_a_bucket_races(app, tuned, double):
    twice = tuned([40, 30, 10, 20])
    twice(*arrays(64))
    raced = len(double.launches)
    twice(*arrays(33))
    assert [variant(launch) for launch in double.launches[raced:]] == [3]

    double.on_launch = Script(double, {1: 9, 2: 5, 3: 9, 4: 9})
    twice(*arrays(65))
    assert app.winners() == [(64, 3), (128, 2)]


@pytest.mark.parametrize("tune", [False, True])
def test_later_program_takes_the_winner_without_a_race(app, tuned, double, tune):
    tuned([40, 30, 10, 20])(*arrays(64))
    raced = len(double.launches)
    kbundle.jit(app.folder, tune=tune)["twice"](*arrays(64))
    assert [variant(launch) for launch in double.launches[raced:]] == [3]


def test_each_params_combination_has_its_own_winner(app, tuned, double):
    app.edit("kbundle.toml", "tune = ", "params = { MODE = [0, 1] }\ntune = ")
    twice = tuned([4, 1, 4, 4])
    twice.specialize(MODE=0)(*arrays(64))
    double.on_launch = Script(double, {1: 4, 2: 4, 3: 4, 4: 1})
    twice.specialize(MODE=1)(*arrays(64))
    assert [twice.specialize(MODE=m).resolve(*arrays(64)).params["V"] for m in (0, 1)] == [2, 4]


def test_race_launches_are_not_recorded_and_the_winners_is(tuned, double):
    twice = tuned([40, 30, 10, 20])
    with kbundle.record() as launched:
        twice(*arrays(64))
    assert {variant(launch) for launch in double.launches} == {1, 2, 3, 4}
    assert launched.hashes == {twice.specialize(V=3).resolve(*arrays(64)).hash}


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        ("wrong", "wrong result: y differs in 1 of 64 elements, first at [63]: 129.0 for 128.0"),
        ("nan", "wrote 1 NaN to y"),
        ("idle", "wrong result: y differs in 64 of 64 elements, first at [0]: 0.0 for 2.0"),
    ],
)
def test_fast_but_wrong_candidate_runs_once_and_is_disqualified(app, tuned, double, part, reason):
    tuned([40, part, 30, 20])(*arrays(64))
    assert app.winners() == [(64, 4)]
    assert app.reasons() == {2: reason}
    assert Counter(map(variant, double.launches))[2] == 1


def test_default_that_writes_nans_is_not_the_reference(app, tuned):
    tuned(["nan", 30, 10, 20])(*arrays(64))
    assert (app.winners(), list(app.reasons())) == ([(64, 3)], [1])
    assert app.results()[0]["default"] is None


def test_nans_that_no_candidate_wrote_disqualify_nobody(app, tuned):
    y = kbundle.to_device(np.full(80, np.nan, "float32"))
    tuned([40, 30, 10, 20])(arrays(64)[0], y, 64)
    assert (app.winners(), app.reasons()) == ([(64, 3)], {})


def test_bucket_stays_untuned_when_every_candidate_is_out(app, tuned, double):
    with pytest.warns(RuntimeWarning, match=r"twice\(pow2\(n\)=64\): stays untuned.*wrote 1 NaN"):
        tuned(["nan"] * 4)(*arrays(64))
    assert list(map(variant, double.launches)) == [1, 2, 3, 4, 1]
    assert not (app / "tuning.json").exists()


def test_default_that_all_others_contradict_is_pointed_out(tuned):
    with pytest.warns(RuntimeWarning, match="most candidates differ from the first"):
        tuned(["wrong", 30, 10, 20])(*arrays(64))


def test_check_that_could_not_have_failed_is_pointed_out(tuned):
    zeros = [kbundle.to_device(np.zeros(64, "float32")) for _ in "xy"]
    with pytest.warns(RuntimeWarning, match="changed none of its arrays"):
        tuned([40, "idle", 10, 20])(*zeros, 64)


@pytest.mark.parametrize(
    ("tolerance", "winner"),
    [("", 3), ("tolerance = 0.02", 2), ("tolerance = { rtol = 0.005 }", 3)],
)
def test_tolerance_decides_whether_a_small_error_wins(app, tuned, tolerance, winner):
    app.edit("kbundle.toml", "grid = ", f"{tolerance}\ngrid = ")
    tuned([40, "off", 10, 20])(*arrays(64))
    assert app.winners() == [(64, winner)]


@pytest.mark.parametrize("by_address", [False, True])
def test_in_place_kernel_has_the_effect_of_one_launch(app, tuned, by_address):
    as_bump(app)
    x, _, n = arrays(64)
    tuned([40, "wrong", 10, 20], "bump")(x.address if by_address else x, n)
    assert x.to_numpy().tolist() == list(range(2, 66))
    assert (app.winners(), list(app.reasons())) == ([(64, 3)], [2])


def test_prepare_races_but_leaves_the_arrays_as_they_were(app, tuned, double):
    as_bump(app)
    x, _, n = arrays(64)
    launch = tuned([40, 30, 10, 20], "bump").prepare(x, n)
    assert x.to_numpy().tolist() == list(range(1, 65))
    launch()
    assert variant(double.launches[-1]) == 3


def test_device_variable_is_restored_and_compared(app, double):
    source = """
        __device__ int calls;
        template <int V> __global__ void twice(const float*, float*, int) { calls += 1; }
    """
    app.write({"kernels.cu": source})

    def play(launch):
        address = double.global_address(launch, "calls")
        step = 2 if variant(launch) == 4 else 1
        double.write(address, np.frombuffer(double.read(address, 4), "int32") + step)
        return 10 / variant(launch)

    double.on_launch = play
    kbundle.jit(app.folder, tune=True)["twice"](*arrays(64))
    assert [copy.data for copy in double.read_global("calls")] == [(1).to_bytes(4, "little")]
    assert app.winners() == [(64, 3)]
    assert "variable calls differs" in app.reasons()[4]


def test_every_timed_launch_follows_one_restore_and_one_flush(app, tuned, double):
    twice = tuned([])
    script, seen, copies = Script(double, dict.fromkeys(range(5), 10)), [], []

    def play(launch):
        calls = double.calls
        seen.append((calls["cuMemsetD8Async"], calls["cuEventRecord"], double.allocated))
        copies.append(calls["cuMemcpyDtoDAsync"])
        return script(launch)

    double.on_launch = play
    call = arrays(64)
    before = double.allocated
    twice(*call)

    # The const input is not copied: the only extra memory is the flush and the output's backup.
    held = before + 2 * H100.l2_size + 64 * 4
    assert seen[:-1] == [(n, 2 * n - 1, held) for n in range(1, len(seen))]
    assert {b - a for a, b in itertools.pairwise(copies[3:])} == {1}
    gc.collect()
    assert double.allocated == before


@pytest.mark.parametrize("delay", [20, 900])
def test_short_kernels_are_not_timed_on_the_hosts_delay(app, tuned, double, delay):
    double.timing(host_delay=delay, fill=15)
    tuned([6, 5, 3, 4])(*arrays(64))
    assert app.results()[0]["winner"] == {"tune": {"V": 3}, "time_us": 3, "spread_us": 0}


def test_candidates_are_warmed_then_interleaved_and_losers_leave_early(tuned, double):
    tuned([40, 30, 10, 20])(*arrays(64))
    order = list(map(variant, double.launches))
    rounds = [order[start : start + 4] for start in (4, 8, 12)]
    assert order[:4] == [1, 2, 3, 4]
    assert all(sorted(one) == [1, 2, 3, 4] for one in rounds)
    assert len(set(map(tuple, rounds))) > 1
    assert set(order[16:]) == {3, 4}


def test_slow_first_launch_does_not_count(app, tuned, double):
    twice, script, warm = tuned([]), Script(double, {1: 40, 2: 30, 3: 10, 4: 20}), set()

    def play(launch):
        cold = launch.function not in warm and variant(launch) == 3
        warm.add(launch.function)
        return script(launch) + 5000 * cold

    double.on_launch = play
    twice(*arrays(64))
    assert app.results()[0]["winner"] == {"tune": {"V": 3}, "time_us": 10, "spread_us": 0}


def test_clock_that_slows_down_does_not_favour_the_first(app, tuned, double):
    twice, script = tuned([]), Script(double, {1: 103, 2: 102, 3: 102, 4: 100})
    ticks = itertools.count()
    double.on_launch = lambda launch: script(launch) * (1 + 0.005 * next(ticks))
    twice(*arrays(64))
    assert app.winners() == [(64, 4)]


def test_race_runs_on_the_calls_stream(tuned, double):
    stream = new_stream()
    tuned([40, 30, 10, 20])(*arrays(64), stream=stream)
    assert {launch.stream for launch in double.launches} == {stream}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("block = [32]", 'block = ["512 * V"]'),
        ("block = [32]", 'block = [32]\nshared = "100000 * V"'),
        ("block = [32]", 'block = [32]\nwhere = ["V * 32 <= n"]'),
    ],
)
def test_candidates_that_cannot_launch_are_never_tried(app, tuned, double, old, new):
    app.edit("kbundle.toml", old, new)
    tuned([40, 30, 10, 20])(*arrays(64))
    assert (app.winners(), app.reasons()) == ([(64, 2)], {})
    assert double.calls["cuLaunchKernelEx"] == len(double.launches)


def test_candidate_with_too_many_registers_is_never_tried(app, tuned, double):
    source = """
        template <int V> __global__ void twice(const float* x, float* y, int n) {
            constexpr int N = V > 2 ? 100 : 1;
            float held[N] = {};
            for (int step = 0; step < n; ++step) {
                #pragma unroll
                for (int i = 0; i < N; ++i) held[i] = held[i] * x[step] + i;
            }
            #pragma unroll
            for (int i = 0; i < N; ++i) y[i] = held[i];
        }
    """
    app.write({"kernels.cu": source}).edit("kbundle.toml", "[32]", "[1024]")
    tuned([40, 30, 10, 20])(*arrays(64))
    assert (app.winners(), app.reasons()) == ([(64, 2)], {})
    assert double.calls["cuLaunchKernelEx"] == len(double.launches)


def test_race_moves_to_the_next_target_when_the_first_has_no_candidate(app, tuned):
    app.add_target("sm_90a")
    guard = '#ifdef __CUDA_ARCH_FEAT_SM90_ALL\nstatic_assert(V < 0, "no");\n#endif\n'
    app.edit("kernels.cu", "float* y, int n) {\n", "float* y, int n) {\n" + guard)
    tuned([40, 30, 10, 20])(*arrays(64))
    assert (app.winners(), app.results()[0]["target"]) == ([(64, 3)], "sm_90")


def test_budget_ends_a_race_of_slow_kernels(app, tuned, double):
    times = [501e3, 502e3, 500e3, 503e3]
    tuned(times)(*arrays(64))
    spent = sum(times[variant(launch) - 1] for launch in double.launches[:-1])
    assert 10e6 - max(times) < spent <= 10e6 + max(times)
    assert app.winners() == [(64, 3)]


def test_candidates_that_the_budget_never_reached_are_counted(app, tuned, double):
    with pytest.warns(RuntimeWarning, match="budget ran out with 2 of its candidates untried"):
        tuned([3e6, 2.5e6, 1, 1])(*arrays(64))
    assert {variant(launch) for launch in double.launches} == {1, 2}
    assert (app.winners(), app.results()[0]["unreached"]) == ([(64, 2)], 2)


def test_sample_races_the_same_few_each_time_and_the_default_among_them(app, tuned, double):
    app.edit("kbundle.toml", "[1, 2, 3, 4] }", f"{list(range(1, 41))} }}\nsample = 4")
    fields = []
    for n in (64, 128):
        start = len(double.launches)
        tuned(range(100, 60, -1))(*arrays(n))
        fields.append({variant(launch) for launch in double.launches[start:]})
    assert fields[0] == fields[1] != {1, 2, 3, 4}
    assert (len(fields[0]), min(fields[0])) == (4, 1)
    assert app.winners()[0] == (64, max(fields[0]))


def test_fault_asks_for_another_run_which_goes_without_the_culprit(app, tuned, double, use_gpu):
    parts = [40, "fault", 10, 20]
    with pytest.warns(RuntimeWarning, match="faulted"), pytest.raises(TuningError, match="V=2"):
        tuned(parts)(*arrays(64))
    use_gpu(H100)
    tuned(parts)(*arrays(64))
    assert 2 not in map(variant, double.launches)
    assert "ILLEGAL_ADDRESS" in app.reasons()[2]

    use_gpu(H100)
    app.edit("kbundle.toml", "[32]", "[64]")
    tuned([40, 5, 10, 20])(*arrays(128))
    assert app.winners() == [(64, 3), (128, 2)]


def test_earlier_fault_is_not_blamed_on_a_candidate(app, tuned):
    twice, call = tuned([40, "fault", 10, 20]), arrays(64)
    twice.specialize(V=2)(*call)
    with pytest.raises(kbundle.Error, match="ILLEGAL_ADDRESS"):
        twice(*call)
    assert not (app / "kbundle-out/quarantine").exists()


def test_wrong_call_fails_as_such_before_any_race(tuned, double):
    with pytest.raises(ArgumentError, match="'y'"):
        tuned([1, 1, 1, 1])(arrays(64)[0], kbundle.empty(64, "int32"), 64)
    assert not double.launches


def test_nothing_but_a_real_unpinned_launch_races(app, tuned, double):
    twice, call = tuned([40, 30, 10, 20]), arrays(64)
    twice.warm(*call)
    twice.resolve(*call)
    twice.specialize(V=2)(*call)
    with kbundle.dry_run("h100"):
        twice(*arrays(64))
    assert list(map(variant, double.launches)) == [2]
    assert not (app / "tuning.json").exists()


def test_call_in_a_graph_capture_is_not_raced_and_says_so(app, tuned):
    twice, call, stream = tuned([40, 30, 10, 20]), arrays(64), new_stream()
    twice.warm(*call)
    cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    with pytest.warns(RuntimeWarning, match="graph capture"):
        twice(*call, stream=stream)
    status, graph = cu.cuStreamEndCapture(stream)
    assert not status
    cu.cuGraphDestroy(graph)
    assert not (app / "tuning.json").exists()


def test_threads_that_meet_in_a_bucket_share_one_race(app, tuned, double):
    twice = tuned([40, 30, 10, 20])
    threads = [threading.Thread(target=twice, args=arrays(64)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert Counter(map(variant, double.launches))[1] == 4
    assert app.winners() == [(64, 3)]


def test_only_new_candidates_race_the_winner_until_its_code_changes(app, tuned):
    app.edit("kbundle.toml", "[1, 2, 3, 4]", "[1, 2, 3]")
    tuned([40, 30, 10, 20])(*arrays(64))
    app.edit("kbundle.toml", "[1, 2, 3]", "[1, 2, 3, 4]")
    tuned([1, 1, 10, 5])(*arrays(64))
    (result,) = app.results()
    times = [result[name]["time_us"] for name in ("winner", "runner_up", "default")]
    assert (app.winners(), times) == ([(64, 4)], [5, 10, 40])
    app.edit("kernels.cu", "2 * x", "3 * x")
    tuned([40, 5, 10, 20])(*arrays(64))
    assert app.winners() == [(64, 2)]
