"""The first stage's checks, and the order in which they start.

A check takes a `Program`, and a dict for the details that go into the results.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass

from kbundle.toolkit.finding import Tools, why_no_toolkit
from tests.gpu import comparisons

KERNELS = {
    "eager": ["gate", "row_sum"],
    "compiled": ["layer_norm", "gelu_backward", "amax"],
    "cuda_graphs": ["square", "accumulate", "fused_add_mul_sum"],
}
"""For each program, parts of the names of kernels that its traces must have."""
ROUNDING = 1e-2
"""The tolerance in half precision, where Inductor's configs and attention may sum in any order."""


class Skipped(Exception):
    """This machine cannot run a check. The message says why."""


def shipped_graphs_compute_what_traced_ones_do(program, details):
    served = program.served("--host-code")
    _compare_with_stock(program, served, ROUNDING, details)
    assert not program.stock.facts["graphs_loaded"], "the stock run had a warm cache"
    expected = {"graphs_loaded": 2, "graphs_generated": 0}
    assert served.facts == expected, f"a graph did not come from the bundle: {served.facts}"


def served_kernels_compute_in_graphs_that_are_traced(program, details):
    _compare_with_stock(program, served := program.served(), ROUNDING, details)
    assert not served.facts["graphs_loaded"], "a graph was loaded without --host-code"


def shipped_library_computes_what_a_built_one_does(program, details):
    tools = Tools.find(os.environ)
    if not tools.nvcc:
        raise Skipped(why_no_toolkit())
    if not (tools.cxx and tools.ninja):
        raise Skipped("torch needs a C++ compiler and ninja to build the stock extension.")
    # torch takes the wrong folder for the toolkit if nvcc is a script or a link.
    program.stock_variables["CUDA_HOME"] = tools.root
    # With no nvcc and an empty cache, the library can come only from the bundle.
    cache = str(program.folder / "production-cache")
    served = program.served("--host-code", KBUNDLE_NVCC="", KBUNDLE_CACHE=cache)
    _compare_with_stock(program, served, 0, details)


def generic_code_computes_what_exact_code_does(program, details):
    _compare_with_stock(program, served := program.served(), 0, details)
    # The miss log has a line for each call that got other code than Triton would compile.
    assert len(served.logged) == 3, f"{len(served.logged)} of the 3 calls were inexact"


def cuda_graphs_replay_served_kernels(program, details):
    _compare_with_stock(program, served := program.served(), 0, details)
    for run in (program.stock, served):
        assert run.facts == {"graphs_replayed": 2}, f"a CUDA graph was not replayed: {run.facts}"


def served_outputs_are_the_stock_ones(program, details):
    _compare_with_stock(program, program.served(), 0, details)


def dry_trace_has_the_candidates_of_the_real_one(program, details):
    details["notes"] = program.dry_replay["notes"]
    dry = program.trace("dry", program.dry_replay)
    real = program.trace("real", program.kbundle("real", "replay", "--on-device"))
    comparisons.same_candidates(dry, real, KERNELS[program.name], details)


def fastest_config_wins(program, details):
    report = program.kbundle("tune", "tune")
    comparisons.fastest_won(report, int((program.folder / "tune/count").read_text()), details)


def _compare_with_stock(program, served, tolerance, details):
    stock = program.stock
    details.update(notes=program.dry_replay["notes"], served=served.facts, stock=stock.facts)
    comparisons.same_outputs(served.outputs, stock.outputs, tolerance, details)
    assert stock.compiled, "the stock run compiled nothing"
    assert not served.compiled, f"the served run compiled {served.compiled}"


@dataclass(frozen=True)
class Plan:
    """The checks of one program. They share its bundle, and so run one after another."""

    program: str
    checks: list[Callable]
    capture: str = ""
    """The lines of the recipe's `[capture]`."""
    is_timed: bool = False
    """Whether other work on the GPU would disturb it. It then runs alone, after the others."""


PLANS = [
    Plan(
        "compiled",
        [
            shipped_graphs_compute_what_traced_ones_do,
            dry_trace_has_the_candidates_of_the_real_one,
            served_kernels_compute_in_graphs_that_are_traced,
        ],
        "host_code = true",
    ),
    Plan("extension", [shipped_library_computes_what_a_built_one_does], "host_code = true"),
    Plan("generic", [generic_code_computes_what_exact_code_does], 'generic = "all"'),
    Plan(
        "cuda_graphs",
        [cuda_graphs_replay_served_kernels, dry_trace_has_the_candidates_of_the_real_one],
    ),
    Plan(
        "eager", [dry_trace_has_the_candidates_of_the_real_one, served_outputs_are_the_stock_ones]
    ),
    Plan("race", [fastest_config_wins], is_timed=True),
]
"""The riskiest come first: those on which a real GPU is likeliest to differ from the double."""
