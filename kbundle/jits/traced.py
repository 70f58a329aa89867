"""Shared code for the adapters of JITs that trace, such as CuTe DSL and TileLang.

Such a JIT hands its program a compiled object, which the program may or may not go on to launch.
"""

import enum
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from kbundle.model.builds import Build, hidden
from kbundle.model.candidates import Value
from kbundle.model.code import Variant
from kbundle.model.definitions import Definitions
from kbundle.model.devices import Profile
from kbundle.model.errors import Error
from kbundle.model.specializations import Constant, Specialization
from kbundle.model.targets import Target
from kbundle.model.winners import TuningKey
from kbundle.providers.captured.answers import Answers, CaptureProblem, Code
from kbundle.runtime.devices.current import current_device
from kbundle.system.frames import calling_line
from kbundle.system.locks import once

_Held = TypeVar("_Held")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_PLACES = re.compile("CACHE|_DIR$|_LIBS$|^TL_.*_PATH$")

probing = ContextVar("probing", default=False)
"""Whether an autotuner is only asking what a config would compile."""


@contextmanager
def setting(variable: ContextVar[_Held], value: _Held) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def ignoring_config_errors() -> Iterator[None]:
    """Ignore a config's exception, as these JITs' autotuners do, unless it is kbundle's own."""
    try:
        yield
    except Error:
        raise
    except Exception:
        return


def leave_to_jit(answers: Answers, jit: str, kernel: str, cause: str) -> None:
    """Report that a kernel is not captured, and why. Its JIT compiles it, and that is no miss."""
    answers.cannot_capture(jit, CaptureProblem(kernel, *calling_line(), cause, tolerated=True))


@dataclass
class Traced:
    """A `Compilation` whose definitions are the compiler's whole input, and need no other check."""

    wanted: Specialization
    stock: Callable[[], Any]

    @cached_property
    def device(self) -> Profile:
        return current_device().profile

    def front_end(self) -> str:
        return ""

    def objection(self, found: Variant) -> str | None:
        return None


def shortcut(answers: Answers, build: Build) -> tuple[Build, Code] | None:
    """Return the shipped build that replaces tracing, with its machine code, or None."""
    for found in answers.get(build):
        target, definitions = Target.native(current_device().profile.sm), Definitions(found.code)
        wanted = Specialization(found.tool, target, definitions, found.name, {}, is_traced=True)
        if code := answers.code(Traced(wanted, stock=lambda: None)):
            return found, code
    return None


class Pending:
    """A proxy for a compiled object, which `finish` makes when the program first uses it."""

    def __init__(self, wanted: Specialization, finish: Callable[[], Any]) -> None:
        vars(self).update(kbundle_wanted=wanted, _finish=once(finish))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._finish()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._finish(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._finish(), name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """The class of the real object, so that `isinstance` sees through the proxy."""
        return type(self._finish())


def finished(compiled: Any) -> Any:
    return compiled._finish() if issubclass(type(compiled), Pending) else compiled


def variables(*prefixes: str) -> dict[str, str]:
    """Return the environment variables with these prefixes, except those that only name paths."""
    named = (item for item in os.environ.items() if item[0].startswith(prefixes))
    return {name: value for name, value in named if not _PLACES.search(name)}


def shown(text: str) -> str:
    """Return a value as an input of a build. One that may hold a path is hidden by its digest."""
    return hidden(text) if "/" in text else text


def variable_inputs(found: Mapping[str, str]) -> dict[str, str]:
    return {f"the variable {name}": shown(value) for name, value in found.items()}


def option_inputs(words: Iterable[str]) -> dict[str, str]:
    """Label each `NAME=VALUE` or bare `NAME` as an input. A repeated name keeps all its values."""
    values = defaultdict(list)
    for name, _, value in (word.partition("=") for word in words):
        values[f"the option {shown(name)}"].append(value or "given")
    return {label: shown(" ".join(own)) for label, own in values.items()}


def spelled(value: Any) -> Value:
    """Return a readable form of a value, for reports and stable hashes. It never selects code."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, bool | int) or (isinstance(value, float) and abs(value) < float("inf")):
        return value
    if isinstance(value, tuple | list):
        return f"({', '.join(str(spelled(item)) for item in value)})"
    if isinstance(value, type) or callable(value):
        return str(getattr(value, "__name__", type(value).__name__))
    return _ADDRESS.sub("", str(value)).removeprefix("torch.")


def constant(value: Value) -> Constant:
    return Constant({"text": value} if isinstance(value, str) else value)


def tuning_key(kernel: str, facts: Mapping[str, Any]) -> TuningKey:
    """Return a tuning key in which integer facts are sizes, and all others must match exactly.

    The sizes decide which other key is nearest.
    """
    sizes = {name: value for name, value in facts.items() if type(value) is int}
    others = {name: spelled(value) for name, value in facts.items() if name not in sizes}
    return TuningKey(kernel, others, tuple(sizes), tuple(sizes.values()))


def tensor_facts(name: str, dtype: object, shape: Any, strides: Any) -> dict[str, Any]:
    """Return a tensor's facts for `tuning_key`: its dtype, stride pattern and extents."""
    layout = "".join(str(stride) if stride < 2 else "?" for stride in strides)
    return {name: f"{spelled(dtype)}:{layout}"} | {f"{name}.{n}": e for n, e in enumerate(shape)}
