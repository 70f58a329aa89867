"""Races of whole operations. Every time is the double's scripted one."""

import pytest

import kbundle
from tests.double import H100
from tests.tuning.stage import Script, arrays, floats

pytestmark = pytest.mark.filterwarnings("error:kbundle")


class TestOperation:
    """`twice<V>` fills a workspace of V parts, and `finish` copies the first to the output."""

    @pytest.fixture
    def kernels(self, app, double):
        finish = 'source = "kernels.cu"\nentry = "finish"\ngrid = [1]\nblock = [32]\n'
        app.edit("kbundle.toml", "[workloads", f"[kernels.finish]\n{finish}[workloads")
        source = "__global__ void finish(const float* parts, float* y, int n, int count) {}\n"
        app.write({"kernels.cu": (app / "kernels.cu").read_text() + source})
        self.parts = {1: 40, 2: 20, 3: 13, 4: 10}

        def play(launch):
            if "finish" not in launch.function:
                return Script(double, self.parts)(launch)
            double.write(launch.integer(1), floats(double, launch.integer(0), launch.integer(2)))
            return 10 * launch.integer(3)

        double.on_launch = play
        return kbundle.jit(app.folder, tune=True)

    @pytest.fixture
    def split(self, kernels):
        @kernels["twice"].operation
        def split(twice, x, y, n):
            count = twice.params["V"]
            parts = kbundle.empty((count, n), "float32")
            twice(x, parts, n)
            y = kbundle.empty(n, "float32") if y is None else y
            kernels["finish"](parts, y, n, count)
            return {"y": y}

        return split

    def test_reduction_counts_towards_the_time(self, app, kernels, split):
        x, y, n = arrays(64)
        with kbundle.record() as launched:
            split(x, y, n)
        assert app.results()[0]["winner"] == {"tune": {"V": 2}, "time_us": 40, "spread_us": 0}
        assert y.to_numpy().tolist() == list(range(2, 130, 2))
        winner, finish = kernels["twice"].resolve(x, y, n), kernels["finish"].resolve(x, y, n, 1)
        assert launched.hashes == {winner.hash, finish.hash}

    def test_python_between_the_launches_does_not(self, app, split, double):
        double.timing(host_delay=400, fill=15)
        split(*arrays(64))
        assert app.results()[0]["winner"] == {"tune": {"V": 2}, "time_us": 40, "spread_us": 0}

    def test_operation_that_waits_for_the_gpu_is_raced_with_a_warning(self, app, kernels):
        @kernels["twice"].operation
        def waiting(twice, x, y, n):
            twice(x, y, n)
            y.to_numpy()

        with pytest.warns(Warning, match="times of 4 of its candidates include the host's"):
            waiting(*arrays(64))
        assert app.winners() == [(64, 4)]

    def test_final_output_is_compared(self, app, split):
        self.parts[2] = "wrong"
        split(*arrays(64))
        assert app.winners() == [(64, 3)]
        assert app.reasons()[2].startswith("wrong result: y differs")

    def test_candidate_cannot_pass_on_what_another_left_in_the_workspace(self, app, kernels):
        @kernels["twice"].operation
        def same_size(twice, x, y, n):
            parts = kbundle.empty(n, "float32")
            twice(x, parts, n)
            kernels["finish"](parts, y, n, 1)

        self.parts[3] = "idle"
        same_size(*arrays(64))
        assert (app.winners(), list(app.reasons())) == ([(64, 4)], [3])

    def test_returned_array_is_compared(self, app, split):
        self.parts[2] = "wrong"
        split(arrays(64)[0], None, 64)
        assert app.winners() == [(64, 3)]
        assert app.reasons()[2].startswith("wrong result: result['y'] differs")

    def test_timed_runs_neither_allocate_nor_copy_the_inputs(self, split, double):
        play, counts = double.on_launch, []

        def counting(launch):
            if "finish" in launch.function:
                counts.append(double.calls)
            return play(launch)

        double.on_launch = counting
        split(*arrays(64))
        first, *_, last = timed = counts[4:-1]
        assert last["cuMemAlloc"] == first["cuMemAlloc"]
        assert last["cuMemcpyDtoDAsync"] - first["cuMemcpyDtoDAsync"] == len(timed) - 1

    def test_const_argument_that_another_launch_writes_is_restored(self, kernels):
        @kernels["twice"].operation
        def in_place(twice, x, y, n):
            twice(x, y, n)
            kernels["finish"](y, x, n, 1)

        x, y, n = arrays(64)
        in_place(x, y, n)
        assert x.to_numpy().tolist() == list(range(2, 130, 2))

    def test_candidate_whose_workspace_does_not_fit_is_left_out(self, app, kernels):
        @kernels["twice"].operation
        def greedy(twice, x, y, n):
            kbundle.empty(H100.memory * (twice.params["V"] == 4), "uint8")
            twice(x, y, n)

        greedy(*arrays(64))
        assert app.winners() == [(64, 3)]
        assert "OUT_OF_MEMORY" in app.reasons()[4]

    def test_operations_own_exception_reaches_the_caller_with_the_arrays_restored(self, kernels):
        @kernels["twice"].operation
        def broken(twice, x, y, n):
            twice(x, y, n)
            raise KeyError("mine")

        x, y, n = arrays(64)
        with pytest.raises(KeyError, match="mine"):
            broken(x, y, n)
        assert not y.to_numpy().any()
