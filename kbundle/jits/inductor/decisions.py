"""Replays the choices that Inductor makes by timing: padding, templates, fusion and combo kernels.

`tune` lets Inductor time them. Later runs give Inductor those timings again, so it chooses alike.
"""

import math
import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from kbundle.hooks.patching import patch
from kbundle.jits.inductor.questions import (
    asking,
    first_option,
    microseconds,
    portable,
    source_digest,
    timing,
)
from kbundle.model.encoding import digest
from kbundle.model.winners import Decision
from kbundle.providers.captured.answers import Answers, Question
from kbundle.runtime.devices.current import is_dry_run

_INSTANT = 1e-9
"""The time that Inductor is given for anything untuned. One instant is less than two, and than any
measured time, so Inductor fuses whatever it can, as it does when it does not benchmark."""
_combos: list[dict[str, float]] = []
"""The times of the combo kernel that is being raced, if any. Its parts are no decisions."""


def install_padding(answers: Answers) -> None:
    pad_mm = sys.modules["torch._inductor.fx_passes.pad_mm"]
    stock_lookup, stock_compare = pad_mm.get_cached_should_pad, pad_mm.is_padded_faster
    config = torch._inductor.config

    def question(key: str) -> Question:
        shapes = re.findall(r"Size\((\[.*?\])\)", key)
        return asking("padding", " @ ".join(shapes[:2]), [portable(key)], {"pad": False})

    def get_cached_should_pad(key: str) -> Any:
        if config.deterministic or config.run_autoheuristic("pad_mm"):
            return None
        if answers.skips((asked := question(key)).key.kernel) and not is_dry_run():
            return stock_lookup(key)
        decision = _ask(answers, asked)
        return decision and decision.config["pad"]

    def is_padded_faster(key: str, plain: float, padded: float) -> bool:
        pads = bool(stock_compare(key, plain, padded))
        times = (
            {"padded": padded, "default": plain} if pads else {"default": plain, "padded": padded}
        )
        answers.decide(question(key), Decision({"pad": pads}, microseconds(times)))
        return pads

    patch(pad_mm, get_cached_should_pad=get_cached_should_pad, is_padded_faster=is_padded_faster)


def install_templates(answers: Answers) -> None:
    module = sys.modules["torch._inductor.select_algorithm"]
    selector = module.AlgorithmSelectorCache
    stock_autotune, stock_precompiler = selector.do_autotuning, selector.make_precompile_fn

    def make_precompile_fn(*args: Any, **kwargs: Any) -> Callable[[], Any]:
        """Put off compiling the choices until they are timed. Inductor would start at once."""
        return lambda: stock_precompiler(*args, **kwargs)()

    def do_autotuning(self: Any, *args: Any, **kwargs: Any) -> Any:
        name, nodes, layout, _, inputs, choices = args[:6]
        if layout.device.type != "cuda" or not choices:
            return stock_autotune(self, *args, **kwargs)
        default = next((c for c in choices if isinstance(c, module.ExternKernelCaller)), choices[0])
        named = {"default" if c is default else _name(c): c for c in choices}
        precision = torch.backends.cuda.matmul.fp32_precision
        facts = [name, inputs, precision, kwargs.get("hint_override"), sorted(map(_name, choices))]
        shapes = ", ".join(str(node.get_size()) for node in nodes[:3])
        option = first_option("max_autotune", "max_autotune_gemm")
        asked = asking("template", f"{name} {shapes}", facts, {"choice": _label(default)}, option)
        if decision := _ask(answers, asked):
            known = decision.timings or {"default": 1000 * _INSTANT}
            return {choice: known[n] / 1000 for n, choice in named.items() if n in known}
        with timing():
            found = stock_autotune(self, *args, **kwargs)
        ranked = sorted(((n, found[c]) for n, c in named.items() if c in found), key=lambda i: i[1])
        if times := microseconds(dict(ranked)):
            answers.decide(asked, Decision({"choice": _label(named[ranked[0][0]])}, times))
        return found

    patch(selector, do_autotuning=do_autotuning, make_precompile_fn=make_precompile_fn)


def install_fusion(answers: Answers) -> None:
    scheduling = sys.modules["torch._inductor.codegen.triton"].TritonScheduling
    scheduler = sys.modules["torch._inductor.scheduler"].Scheduler
    stock_benchmark, stock_compile = scheduling.benchmark_codegened_module, scheduler.compile_kernel

    def benchmark(self: Any, module: Any, *args: Any, **kwargs: Any) -> tuple[float, str]:
        if _combos:
            time, path = stock_benchmark(self, module, *args, **kwargs)
            _combos[-1]["apart"] += time
            return time, path
        sizes = "x".join(map(str, (module.triton_.size_hints or {}).values())) or "a template"
        option = first_option("benchmark_fusion", "max_autotune", "max_autotune_gemm")
        asked = asking("fusion", sizes, [source_digest(module.__file__)], {"runs": True}, option)
        if decision := _ask(answers, asked):
            time = decision.timings.get("kernel", 1000 * _INSTANT) / 1000
            return time if decision.config["runs"] else math.inf, module.__file__
        with timing():
            time, path = stock_benchmark(self, module, *args, **kwargs)
        times = microseconds({"kernel": time}) or {"failed": 0}
        answers.decide(asked, Decision({"runs": math.isfinite(time)}, times))
        return time, path

    def compile_kernel(*args: Any, **kwargs: Any) -> Any:
        with timing():
            return stock_compile(*args, **kwargs)

    patch(scheduling, benchmark_codegened_module=benchmark)
    patch(scheduler, compile_kernel=compile_kernel)
    _install_combos(answers, scheduler)


def _install_combos(answers: Answers, scheduler: Any) -> None:
    """A combo kernel does the work of several independent ones in one launch."""
    stock_compare, stock_benchmark = (
        scheduler.speedup_by_combo_kernel,
        scheduler.benchmark_combo_kernel,
    )

    def speedup_by_combo_kernel(self: Any, nodes: list[Any]) -> bool:
        if not (torch._inductor.config.benchmark_combo_kernel and nodes[0].is_gpu()):
            return bool(stock_compare(self, nodes))
        facts = [[_work_of(part) for part in node.get_nodes()] for node in nodes]
        asked = asking(
            "combo", f"{len(nodes)} kernels", facts, {"combine": True}, "benchmark_combo_kernel"
        )
        if decision := _ask(answers, asked):
            return bool(decision.config["combine"])
        _combos.append(times := {"default": math.inf, "apart": 0.0})
        try:
            with timing():
                combines = bool(stock_compare(self, nodes))
        finally:
            _combos.pop()
        ranked = microseconds(times if combines else dict(reversed(times.items())))
        answers.decide(asked, Decision({"combine": combines}, ranked or {"failed": 0}))
        return combines

    def benchmark_combo_kernel(*args: Any, **kwargs: Any) -> Any:
        apart = _combos[-1]["apart"]
        whole, cloning, paths = stock_benchmark(*args, **kwargs)
        _combos[-1].update(default=whole - cloning, apart=apart)
        return whole, cloning, paths

    patch(
        scheduler,
        speedup_by_combo_kernel=speedup_by_combo_kernel,
        benchmark_combo_kernel=benchmark_combo_kernel,
    )


def _work_of(node: Any) -> list[object]:
    """Describe a kernel well enough to tell it from others, without generating its code."""
    operators = sorted(
        {str(origin.target) for origin in node.node.origins if origin.op == "call_function"}
    )
    accesses = sorted(map(str, node.read_writes.reads_and_writes()))
    return [
        [re.sub(r" at 0x\w+", "", name) for name in operators],
        accesses,
        str(node.node.get_dtype()),
    ]


def _ask(answers: Answers, question: Question) -> Decision | None:
    """Ask for a decision. A skipped one is timed in production, and is the default in a dry run."""
    if answers.skips(question.key.kernel):
        return Decision(question.default) if is_dry_run() else None
    return answers.decide(question)


def _name(choice: Any) -> str:
    """Name a choice in a way that holds in every process.

    Inductor numbers its own names as it goes, and its keys hold the GPU's number.
    """
    path = getattr(getattr(choice, "bmreq", None), "module_path", None)
    return digest([_label(choice), path and source_digest(path)])[:8]


def _label(choice: Any) -> str:
    name = re.sub(r"_\d+$", "", choice.name)
    return f"{name} {choice.description or getattr(choice, 'kwargs', None) or ''}".strip()
