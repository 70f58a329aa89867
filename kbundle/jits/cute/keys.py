"""Labels the inputs of a `cute.compile` that are known before tracing.

What arbitrary Python reads cannot be known, so only some libraries' kernels get such a key. Their
adapters call `allow_shortcuts`, as a promise that the kernels read only their arguments, their
globals and the library's own environment variables.
"""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import count
from typing import Any

import cutlass
from cutlass.cute import runtime
from cutlass.cutlass_dsl import CuTeDSL

from kbundle.jits.cute.describing import cuda_version, is_passed
from kbundle.jits.reads import Watcher
from kbundle.jits.spelling import Speller, Unspellable
from kbundle.jits.traced import option_inputs, shown, variable_inputs, variables
from kbundle.model.builds import hidden

_allowed: dict[str, tuple[str, ...]] = {}
_prefixes = {"CUTE_DSL_"}
_watcher = cache(lambda libraries: Watcher(["cutlass"], libraries, added=["from_str"]))


def allow_shortcuts(
    package: str, *, traces: Sequence[str] = (), prefixes: Sequence[str] = ()
) -> None:
    """Allow shortcuts for a package's kernels.

    `traces` names the other packages whose code those kernels run. `prefixes` are those of the
    package's environment variables.
    """
    _allowed[package] = (package, *traces)
    _prefixes.update(prefixes)


def libraries_of(function: Any) -> tuple[str, ...]:
    """Return the libraries whose code a function runs, or none unless all allow shortcuts."""
    module = function.__globals__["__name__"]
    found = next((own for name, own in _allowed.items() if f"{module}.".startswith(f"{name}.")), ())
    return found if _allowed.keys() >= {*found} else ()


class Call(Speller):
    """Spells a call of a library's function as labelled `inputs`. Raises Unspellable."""

    def __init__(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], options: str
    ) -> None:
        import tvm_ffi

        super().__init__(["cutlass", *(libraries := libraries_of(function))])
        self.watcher, self._numbers = _watcher(libraries), count()
        parameters = dict(enumerate(inspect.signature(function).parameters.values()))
        texts = {"the function": self.spell(function)}
        for place, value in enumerate(args):
            parameter = parameters.get(place)
            label = f"the argument {parameter.name if parameter else place}"
            if parameter and is_passed(parameter, value):
                is_wide = type(value) is int and value.bit_length() > 31
                texts[label] = f"{type(value).__name__}{'64' * is_wide}"
            elif label == "the argument self":
                texts["the class"] = self.spell(type(value))
                texts |= {f"self.{name}": self.spell(v) for name, v in sorted(vars(value).items())}
            else:
                texts[label] = self.spell(value)
        texts |= {f"the keyword {name}": self.spell(v) for name, v in sorted(kwargs.items())}
        settings = CuTeDSL._get_dsl().envar
        self.inputs = {
            **{label: shown(text) for label, text in texts.items()},
            **option_inputs(options.split()),
            **variable_inputs(variables(*_prefixes)),
            "the architecture": settings.arch,
            "a setting of CuTe DSL's": hidden(_switches(settings)),
            "the release of CuTe DSL": cutlass.__version__,
            "CuTe DSL's CUDA": cuda_version(),
            "the release of TVM FFI": tvm_ffi.__version__,
        }

    @property
    def classes(self) -> list[type]:
        return [value for _, value in self.met.values() if isinstance(value, type)]

    def instance(self, value: Any) -> str:
        if isinstance(value, runtime._Tensor):
            return self.spell((value.__cache_key__, value._use_32bit_stride))
        if type(value).__name__ == "CUstream":
            return "a stream"
        if type(value).__name__ in ("_abc_data", "_tuplegetter", "getset_descriptor"):
            return "what Python puts on a class"
        if not (self.owns(type(value).__module__) and hasattr(value, "__dict__")):
            raise Unspellable(f"a {type(value).__name__}")
        text = self.once(value, self.attributes)
        # The compiler takes two sizes to be equal if they are the same object, so record identity.
        self.met[id(value)] = f"the object {next(self._numbers)}", value
        return text


def _switches(settings: object) -> dict[str, bool]:
    """Return the DSL's boolean settings, which a program may set without using their variables."""
    return {n: v for n, v in vars(settings).items() if type(v) is bool and "cach" not in n}
