"""Builds the questions behind Inductor's decisions. Each is the same on every rank and card."""

import math
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kbundle.jits.triton.driver import active_device
from kbundle.jits.triton.naming import GENERATED
from kbundle.model.encoding import digest
from kbundle.model.winners import Config, TuningKey
from kbundle.providers.captured.answers import Question

_OF_THE_DEVICE = re.compile(
    r"DeviceProperties\([^)]*\)|cuda:[^'\"]*|(?:DeviceGuard|set_device|get_raw_stream)\(\d+\)|stream\d+"
)
_under_way: list[object] = []


def asking(
    kind: str, subject: str, facts: list[Any], default: Config, option: str = ""
) -> Question:
    """Make a question. `subject` describes it for people, and `facts` tell it from any other."""
    key = TuningKey(f"{GENERATED}.{kind}_{digest(facts)[:12]}", {"of": subject}, (), ())
    return Question(GENERATED, key, active_device().profile, default, option)


def first_option(*names: str) -> str:
    """Name the first of these options of Inductor's that the program has turned on."""
    config = sys.modules["torch._inductor.config"]
    return next((name for name in names if getattr(config, name, False)), "")


def portable(text: str) -> str:
    return _OF_THE_DEVICE.sub("", text)


def source_digest(path: str) -> str:
    return digest(portable(Path(path).read_text()))


def microseconds(milliseconds: Mapping[str, float | None]) -> dict[str, float]:
    """Convert times and drop those that failed. None is rounded, since Inductor compares sums."""
    finite = {name: ms for name, ms in milliseconds.items() if ms is not None and math.isfinite(ms)}
    return {name: 1000 * float(ms) for name, ms in finite.items()}


@contextmanager
def timing() -> Iterator[None]:
    """Mark a benchmark of Inductor's, in all threads. Its kernels are not the program's."""
    _under_way.append(mark := object())
    try:
        yield
    finally:
        _under_way.remove(mark)


def is_timing() -> bool:
    return bool(_under_way)
