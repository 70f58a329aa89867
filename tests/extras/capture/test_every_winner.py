"""Random autotuned programs are shipped, and served under each winner that a GPU could find."""

import os
import random

import pytest

from tests.extras.capture.program import script

SEEDS = range(int(os.environ.get("KBUNDLE_TEST_SEEDS", "1")))
HEAD = """
    import sys

    def clock(winner):
        # A `do_bench` under which the config that is tried at that place wins.
        tried = []

        def bench(call, quantiles):
            tried.append(call())
            return [float(len(tried) != winner + 1)] * len(quantiles)
        return bench

    def at_most_n(configs, named, **_):
        return [config for config in configs if config.kwargs["BLOCK"] <= named["n"]]

    @triton.jit
    def follow(x, BLOCK: tl.constexpr):
        tl.store(x, BLOCK)

    class OwnRun(triton.runtime.Autotuner):
        def run(self, *args, **kwargs):
            if not self.cache:
                self.nargs = dict(zip(self.arg_names, args))
                configs = self.prune_configs(kwargs)
                self.cache[()] = min(configs, key=lambda c: self._bench(*args, config=c, **kwargs))
            return self.fn.run(*args, **kwargs, **self.cache[()].all_kwargs())
"""
KERNEL = """
    @triton.jit
    def kernel{number}(x, n, width, FLAG: tl.constexpr, EVEN: tl.constexpr, BLOCK: tl.constexpr):
        i = tl.arange(0, BLOCK)
        tl.store(x + i, width + FLAG + {number}, mask=None if EVEN else i < n)

    def program{number}(winner):
        configs = [triton.Config(dict(BLOCK=block), num_warps=warps) for block, warps in {configs}]
        even = triton.heuristics(dict(EVEN=lambda a: a["n"] % a["BLOCK"] == 0))(kernel{number})
        tuned = {tuner}(
            even, even.arg_names, configs, {key}, None, None,
            prune_configs_by={prune}, do_bench=clock(winner),
        )
        for offset, n, width, flag in {calls}:
            tuned[(1,)](Buffer(offset=offset), n, width, FLAG=flag)
            if {reads_the_winner}:
                follow[(1,)](Buffer(), tuned.best_config.kwargs["BLOCK"] + {number})
"""
TAIL = """
    for winner in range(int(sys.argv[1]) if sys.argv[1:] else 1):
        for program in [value for name, value in globals().items() if name.startswith("program")]:
            program(winner)
"""
KINDS = ["plain", "pruned", "reads the winner", "has its own run"]


def random_kernel(rng, number, kind):
    def call():
        n = rng.choice([64, 96, 1001, 1024])
        return rng.choice([0, 0, 12]), n, rng.choice([16, 16, 48]), rng.randrange(2)

    return KERNEL.format(
        number=number,
        configs=[(block, rng.choice([1, 2])) for block in rng.sample([32, 64, 128], 3)],
        tuner="OwnRun" if kind == "has its own run" else "triton.runtime.Autotuner",
        key=rng.choice([[], ["width"]]),
        prune="dict(early_config_prune=at_most_n)" if kind == "pruned" else None,
        calls=[call() for _ in range(3)],
        reads_the_winner=kind == "reads the winner",
    )


@pytest.mark.parametrize("kinds", [KINDS[:2], KINDS[2:]], ids=["seen", "in rounds"])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_autotuned_program_is_served_whichever_config_wins(program, seed, kinds):
    rng = random.Random(seed)
    kernels = [random_kernel(rng, number, kind) for number, kind in enumerate(kinds)]
    report = program.capture({"main.py": script(HEAD, *kernels, TAIL)}).json("ship")
    ran_again = any("ran for each" in note for note in report["replay"]["notes"])
    assert ran_again == ("plain" not in kinds)
    assert program.served(3).launches == program.stock(3).launches
