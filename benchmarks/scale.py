"""How time and memory grow with the number of candidates and of launches, and start-up time."""

from collections.abc import Iterator
from functools import partial

from benchmarks.report import Row, at_most, best_of, duration
from benchmarks.workspace import Cost, Workspace, workspace

SOURCE = "template <int A, int B> __global__ void put(int* x, int n) { *x = n * A + B; }\n"
TABLES = """
[kernels.put]
source = "put.cu"
entry = "put<{{A}}, {{B}}>"
args = ["x", "n"]
params = {{ A = {values} }}
infer = {{ A = "n" }}
tune = {{ B = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9] }}
grid = 1
block = 1

[workloads.all]
run = ["python", "put.py", "{distinct}", "{launches}"]
"""
WORKLOAD = """
import sys, kbundle
distinct, launches = map(int, sys.argv[1:])
put, x = kbundle.load("bench.kbundle")["put"], kbundle.empty(1, "int32")
for n in range(launches):
    put(x, n % distinct)
"""
STAGES = {
    "no-change build": ("build",),
    "replay": ("replay",),
    "prune": ("prune",),
    "inspect": ("inspect", "--json", "kbundle-out/bench.all.kbundle"),
}


def run() -> Iterator[Row]:
    with workspace() as space:
        programs = ("-c", "import click"), ("-m", "kbundle", "--help")
        times = best_of(15, *(partial(space.python, *words) for words in programs))
        yield at_most("`--help`, against `import click`", *times, 3)

        replays = []
        for launches in (100_000, 10_000_000):
            _prepare(space, 10, launches)
            replays.append(space.kbundle("replay"))
        yield _growth("Replay of ten million launches, against 100,000", *replays, 100, 1.1)

    small, large = _stages(1000), _stages(10_000)
    for stage in STAGES:
        yield _growth(
            f"10,000 candidates against 1,000: {stage}", small[stage], large[stage], 10, 10
        )


def _prepare(space: Workspace, distinct: int, launches: int) -> None:
    (space.folder / "put.cu").write_text(SOURCE)
    (space.folder / "put.py").write_text(WORKLOAD)
    space.recipe(TABLES.format(values=list(range(distinct)), distinct=distinct, launches=launches))
    space.kbundle("build")


def _stages(candidates: int) -> dict[str, Cost]:
    """A tenth of the candidates is launched. Each stage's best run counts, so caches are warm."""
    with workspace() as space:
        _prepare(space, candidates // 10, candidates // 10)
        return {
            stage: min((space.kbundle(*words) for _ in range(3)), key=lambda cost: cost.seconds)
            for stage, words in STAGES.items()
        }


def _growth(what: str, small: Cost, large: Cost, most_time: float, most_memory: float) -> Row:
    time, memory = large.seconds / small.seconds, large.peak_bytes / small.peak_bytes
    costs = (f"{duration(cost.seconds)}, {cost.peak_bytes / 1e6:.0f} MB" for cost in (small, large))
    target = f"at most {most_time:g}x, {most_memory:g}x"
    met = time <= most_time and memory <= most_memory
    return Row(what, *costs, f"{time:.1f}x time, {memory:.2f}x memory", target, met)
