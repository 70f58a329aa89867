"""What every benchmark shares: a row of the report, and ways to time things."""

import importlib
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    what: str
    baseline: str
    measured: str
    result: str
    target: str
    met: bool


def measure(group: str) -> list[Row]:
    return list(importlib.import_module(f"benchmarks.{group}").run())


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def best_of(rounds: int, *actions: Callable[[], object]) -> list[float]:
    """The least time of each action. They take turns, so a busy spell slows them all."""
    times = [[seconds(action) for action in actions] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def duration(time: float) -> str:
    scale, unit = (1, "s") if time >= 1 else (1e3, "ms") if time >= 1e-3 else (1e6, "us")
    return f"{time * scale:.3g} {unit}"


def faster(what: str, baseline: float, measured: float, factor: float) -> Row:
    ratio = baseline / measured
    times = duration(baseline), duration(measured)
    return Row(what, *times, f"{ratio:.3g}x faster", f"{factor:g}x faster", ratio >= factor)


def at_most(what: str, baseline: float, measured: float, factor: float | None) -> Row:
    ratio = measured / baseline
    target = f"at most {factor:g}x" if factor else "none"
    met = factor is None or ratio <= factor
    return Row(what, duration(baseline), duration(measured), f"{ratio:.2f}x", target, met)
