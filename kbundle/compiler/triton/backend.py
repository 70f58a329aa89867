"""The back end for Triton. It compiles for the job's target, whatever GPU the machine has or lacks.

The code assumes only what the signature states. Triton's own launcher recompiles when an address
or an integer stops being a multiple of 16, and a bundle cannot.
"""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kbundle.compiler.jobs import Job, Outcome, Toolchain
from kbundle.compiler.python.backend import PythonBackend
from kbundle.compiler.python.loading import Rejected, run_job
from kbundle.compiler.python.parameters import parse_multiple
from kbundle.compiler.sandbox import Sandbox
from kbundle.compiler.triton.compiled import describe_compiled
from kbundle.compiler.triton.invocation import compile_source, function_named, prepare
from kbundle.hooks.table import JITS
from kbundle.model.candidates import NONE, Axis, Space, Value, encode
from kbundle.model.code import Parameter
from kbundle.model.dtypes import dtype_named
from kbundle.model.errors import listing
from kbundle.model.recipe import Program
from kbundle.model.recipe.settings import Setting
from kbundle.model.rules import EXPRESSION_LISTS
from kbundle.model.source_info import SourceInfo
from kbundle.model.specializations import Passed
from kbundle.model.warning import warning
from kbundle.system.versions import ABSENT, installed_version, require_version

_OPTIONS = (
    *("num_warps", "num_stages", "num_ctas", "maxnreg"),
    *("enable_fp_fusion", "enable_reflect_ftz", "sanitize_overflow", "debug"),
)
_RECIPE_KEYS = {"launch_cooperative_grid": "cooperative", "launch_pdl": "dependent_launch"}
_TYPES = {
    dtype_named(name): name
    for name in (
        *("u1", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"),
        *("fp16", "bf16", "fp32", "fp64", "fp8e4nv", "fp8e5"),
    )
}
_TYPE = re.compile(r"\s*(\*k?)?([\w ]+?)\s*(?::\s*(\d{1,10})\s*)?")
_TENSOR_MEMORY_COLUMNS = 512


class Triton(PythonBackend):
    name = "triton"
    tools = ("triton",)

    def check_table(self, table: Setting, info: SourceInfo) -> None:
        _check_against_autotuner(table, info)

    def toolchain(self, program: Program) -> Toolchain:
        found, oldest = self.version("triton"), JITS["triton"].oldest
        return {"triton": require_version(program.source, "triton", found, oldest, "triton")}

    def version(self, tool: str) -> str:
        return installed_version(*JITS["triton"].distributions) if tool == "triton" else ABSENT

    def run(self, job: Job, sandbox: Sandbox) -> Outcome:
        tools, target = self.toolchain(job.unit.program), prepare(job.unit.target, sandbox, {})

        def work(entry: Any) -> Outcome:
            kernel = _Kernel.of(job.entries[0], entry)
            if job.describe:
                return Outcome(tools, source_info=_describe(kernel, job.unit.constants))
            return _compile(kernel, job, target, tools)

        return run_job(job, sandbox, tools, work)


BACKEND = Triton()


def _check_against_autotuner(table: Setting, info: SourceInfo) -> None:
    """Raise for a table that conflicts with the function's `@triton.autotune`.

    The recipe's `tune` replaces the function's configs, and does not add to them.
    """
    given = {**table["params"].table(), **table["tune"].table()}
    if not table["tune"] and (both := [name for name in info.tune.names if name in given]):
        raise given[both[0]].error(
            "@triton.autotune sets this too.",
            "To replace its configs, list the candidates in `tune`.",
        )
    read = set(re.findall(r"\w+", repr([table[key].value for key in EXPRESSION_LISTS])))
    if table["tune"] and (lost := [n for n in info.tune.names if n in read - given.keys()]):
        raise table["tune"].error(
            f"this replaces the configs of @triton.autotune, so it must list {lost[0]} too.",
            f"Add {lost[0]} and its values to `tune`.",
        )
    if info.filters and not table["where"] and not table["tune"]:
        raise table.error(
            f"`prune_configs_by` runs {', '.join(info.filters)}, and a bundle holds no Python.",
            "Restate it as `where`, or set where = [] if every config is valid for every call.",
        )


@dataclass(frozen=True)
class _Kernel:
    """A jit function, and what the decorators around it add."""

    name: str
    function: Any
    autotuner: Any
    heuristics: tuple[str, ...]

    @classmethod
    def of(cls, name: str, entry: Any) -> "_Kernel":
        from triton.runtime.autotuner import Autotuner, Heuristics
        from triton.runtime.jit import JITFunction

        layers = [entry]
        while isinstance(layers[-1], Autotuner | Heuristics):
            layers.append(layers[-1].fn)
        function, autotuners = layers[-1], [x for x in layers if isinstance(x, Autotuner)]
        if not isinstance(function, JITFunction):
            raise Rejected(f"{name} is not a @triton.jit function. Name one as `entry`.")
        if function.is_gluon():
            raise Rejected(
                f"{name} is a Gluon kernel, which a recipe cannot declare. "
                "Capture it from a program that launches it."
            )
        if starred := [p for p in function.signature.parameters.values() if str(p)[0] == "*"]:
            raise Rejected(f"{name} takes {starred[0]}. Give each argument a name of its own.")
        configs = [config for autotuner in autotuners for config in autotuner.configs]
        unsupported = {
            "a second @triton.autotune": len(autotuners) > 1,
            "a config with `pre_hook`": any(config.pre_hook for config in configs),
            "a config with `ir_override`": any(config.ir_override for config in configs),
        }
        if found := [feature for feature, present in unsupported.items() if present]:
            raise Rejected(
                f"{name} has {found[0]}, which a bundle cannot honour. To do without it, set "
                f'entry = "{name}{".fn" * (len(layers) - 1)}" and list the candidates in `tune`.'
            )
        if function.pre_run_hooks:
            raise Rejected(f"{name} has a pre-run hook. Do its work in the calling program.")
        guessed = (key for x in layers if isinstance(x, Heuristics) for key in x.values)
        return cls(name, function, next(iter(autotuners), None), tuple(guessed))

    @property
    def defaults(self) -> dict[str, Any]:
        return {p.name: p.default for p in self.function.params if p.is_constexpr and p.has_default}

    def locate(self, source: str, line: int) -> str:
        if source != self.function.src:
            return function_named(source)
        lines, first = inspect.getsourcelines(self.function.fn)
        first += next(index for index, text in enumerate(lines) if text.lstrip().startswith("def "))
        return f"{self.function.fn.__code__.co_filename}:{first + line - 1}"

    def arguments(self, given: Mapping[str, Value]) -> list[Any]:
        """Return the parameters that a call passes, which are neither constexpr nor `given`."""
        for name in self.heuristics:
            if name not in given:
                raise Rejected(
                    f"@triton.heuristics sets {name} of {self.name}, and a bundle holds no Python. "
                    f"List its values in `params`, and restate the rule in `infer`."
                )
        for name in given.keys() & _RECIPE_KEYS.keys():
            raise Rejected(
                f"{name} is not a parameter here. Set {_RECIPE_KEYS[name]} = true instead."
            )
        free = [p for p in self.function.params if p.name not in given]
        if unset := [p.name for p in free if p.is_constexpr and not p.has_default]:
            raise Rejected(
                f"{self.name} needs a value for {listing(unset)}. Add it to `params` or `tune`."
            )
        return [p for p in free if not p.is_constexpr]


def _describe(kernel: _Kernel, example: Mapping[str, Value]) -> SourceInfo:
    names = (*kernel.function.arg_names, *_OPTIONS)
    tuner, tune = kernel.autotuner, _configs(kernel, names) if kernel.autotuner else Space()
    args = tuple(p.name for p in kernel.arguments({**tune.values(0), **example}))
    if tuner is None:
        return SourceInfo(args=args, constants=names)
    key = tuple(name for name in tuner.keys if name in args or name in example)
    filters = ("early_config_prune",) if tuner.early_config_prune else ()
    return SourceInfo(args=args, tune=tune, tune_by=key, constants=names, filters=filters)


def _configs(kernel: _Kernel, known: tuple[str, ...]) -> Space:
    configs = [config.all_kwargs() for config in kernel.autotuner.configs]
    names = tuple(dict.fromkeys(name for config in configs for name in config))
    if unknown := [name for name in names if name not in (*known, *_RECIPE_KEYS)]:
        raise Rejected(
            f"A config of {kernel.name} sets {unknown[0]}, which kbundle does not know. "
            "Remove it from the configs."
        )
    rows = {}
    for config in configs:
        values = {**dict.fromkeys(_OPTIONS), **kernel.defaults, **config}
        if absent := [name for name in names if name not in values]:
            raise Rejected(f"Only some configs of {kernel.name} set {absent[0]}. Set it in all.")
        row = tuple(_to_value(name, values[name]) for name in names)
        rows[tuple(map(encode, row))] = row
    return Space((Axis(names, tuple(rows.values())),))


def _to_value(name: str, constant: Any) -> Value:
    import triton.language as tl

    constant = constant.value if isinstance(constant, tl.constexpr) else constant
    if constant is None:
        return NONE
    if isinstance(constant, tl.dtype):
        return f"tl.{constant.codegen_name()}"
    if type(constant) not in (bool, int, float, str):
        raise Rejected(
            f"A config sets {name} to a {type(constant).__name__}. "
            "A parameter can be a number, a boolean, a string, a dtype or None."
        )
    value: Value = constant
    return value


def _from_value(value: Value) -> Any:
    import triton.language as tl

    if isinstance(value, str) and value.startswith("tl."):
        if not isinstance(dtype := getattr(tl, value[3:], None), tl.dtype):
            raise Rejected(f"{value} is not a dtype of Triton. Write one like tl.float16.")
        return dtype
    return None if value == NONE else value


def _compile(kernel: _Kernel, job: Job, target: Any, tools: Toolchain) -> Outcome:
    import triton

    function, declared = kernel.function, dict(job.unit.program.signature)
    given = {name: _from_value(value) for name, value in job.unit.constants.items()}
    arguments = {p.name: _declared(p, declared) for p in kernel.arguments(job.unit.constants)}
    passed = {name: kind for name, kind in arguments.items() if kind}
    values = {**kernel.defaults, **given, **dict.fromkeys(arguments)}
    source = triton.compiler.ASTSource(
        function,
        {n: passed[n].type if n in passed else "constexpr" for n in function.arg_names},
        {name: values[name] for name in function.arg_names if name not in passed},
        {
            (function.arg_names.index(name),): [["tt.divisibility", parameter.multiple_of]]
            for name, parameter in passed.items()
            if parameter.multiple_of > 1
        },
    )
    options = {"debug": bool(function.debug), **{n: given[n] for n in _OPTIONS if n in given}}
    compiled = compile_source(source, target, options, kernel.locate)
    facts = compiled.metadata
    if (facts.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:
        raise Rejected(
            f"It needs {facts.tmem_size} columns of tensor memory and there are "
            f"{_TENSOR_MEMORY_COLUMNS}. Use smaller blocks."
        )
    module, described = describe_compiled(compiled, source.signature)
    slots = iter(described.parameters)
    absent = Parameter("none", "None", 0, 0)
    visible = [next(slots) if kind else absent for kind in arguments.values()]
    described = replace(described, parameters=(*visible, *slots))
    return Outcome(tools, module, {job.entries[0]: described}, note=_note(kernel))


def _declared(argument: Any, declared: Mapping[str, str]) -> Passed | None:
    """Parse an argument's declared type. Return None if the argument is None in this candidate."""
    name = argument.name
    if not (text := declared.get(name, argument.annotation_type)):
        raise Rejected(f'signature: {name} has no type. Add {name} = "*fp32", "i32" or the like.')
    if NONE in text or text.strip() == "None":
        return None
    if text.startswith(("tensordesc", "nvTmaDesc")):
        raise Rejected(
            f"signature.{name}: host tensor descriptors are not supported. "
            "Pass a pointer, and call tl.make_tensor_descriptor in the kernel."
        )
    match = _TYPE.fullmatch(text)
    dtype = dtype_named(match[2]) if match else None
    if not match or not dtype or dtype not in _TYPES or ("float8" in dtype and not match[1]):
        raise Rejected(
            f'signature.{name}: {text!r} is not a type. Write one like "i32", "*fp16" or '
            f'"*fp32:16", from {listing(_TYPES.values(), most=len(_TYPES))}.'
        )
    step = parse_multiple(name, match[3])
    if match[1]:
        return Passed(match[1] + _TYPES[dtype], step)
    if step > 1 and "int" not in dtype:
        raise Rejected(f"signature.{name}: only pointers and integers take :{step}. Remove it.")
    return Passed(_TYPES[dtype], step)


def _note(kernel: _Kernel) -> str:
    if (tuner := kernel.autotuner) is None:
        return ""
    hooks = {
        "pre_hook": tuner.user_defined_pre_hook,
        "post_hook": tuner.user_defined_post_hook,
        "perf_model": tuner.perf_model,
    }
    if not (unused := [name for name, present in hooks.items() if present]):
        return ""
    text = f"`kbundle tune` races {kernel.name} without its autotuner's {listing(unused)}."
    return warning("autotuner-hook-ignored", text)
