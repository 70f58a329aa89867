"""The back end for Triton. It compiles for the job's target, whatever GPU the machine has or lacks.

The code assumes only what the signature states. Triton's own launcher recompiles when an address
or an integer stops being a multiple of 16, and a bundle cannot.
"""

import importlib
import inspect
import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any

from kbundle.compiler.backend import ABSENT
from kbundle.compiler.cubin import Cubin
from kbundle.compiler.jobs import CrashError, Job, Outcome, Toolchain
from kbundle.compiler.python.backend import PythonBackend
from kbundle.compiler.python.loading import Rejected, run_job, set_environment
from kbundle.compiler.python.parameters import parse_multiple, with_parameters
from kbundle.compiler.python.versions import installed_version, require_version
from kbundle.compiler.sandbox import Sandbox
from kbundle.model.candidates import Axis, Space, Value, encode
from kbundle.model.code import Module, Parameter
from kbundle.model.dtypes import DTYPES, dtype_named
from kbundle.model.errors import listing
from kbundle.model.recipe import Program
from kbundle.model.recipe.settings import Setting
from kbundle.model.rules import EXPRESSION_LISTS
from kbundle.model.source_info import SourceInfo

_OLDEST = (3, 6)
_NONE = "<None>"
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

_VALUE = re.compile(r"%[\w$.-]+")
_OPERATION = re.compile(r"\s*(?:%[^=]*= )?\"?([\w.]*)")
_LOADS = {"tt.load", "tt.descriptor_load", "tt.descriptor_gather"}
_STORES = {"tt.store", "tt.atomic_rmw", "tt.atomic_cas", "tt.descriptor_store"}
_VIEWS = {
    *("tt.addptr", "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.advance"),
    *("tt.make_tensor_ptr", "tt.make_tensor_descriptor"),
}


class Triton(PythonBackend):
    name = "triton"
    tools = ("triton",)

    def check_table(self, table: Setting, info: SourceInfo) -> None:
        _check_against_autotuner(table, info)

    def toolchain(self, program: Program) -> Toolchain:
        return {"triton": require_version(program, "triton", self.version("triton"), _OLDEST)}

    def version(self, tool: str) -> str:
        if tool != "triton":
            return ABSENT
        # PyTorch's nightly builds have brought it under the second name.
        found = installed_version("triton")
        return installed_version("pytorch-triton") if found == ABSENT else found

    def run(self, job: Job, sandbox: Sandbox) -> Outcome:
        tools, cache = self.toolchain(job.unit.program), sandbox.scratch / "triton"
        # Triton's cache key misses some globals, so a job must not see another's entries.
        shutil.rmtree(cache, ignore_errors=True)
        set_environment(TRITON_CACHE_DIR=str(cache), TRITON_DISABLE_LINE_INFO="1")
        from triton.backends.compiler import GPUTarget
        from triton.runtime import driver

        target = GPUTarget("cuda", job.unit.target.sm, 32)
        driver.set_active(_TargetDriver(target))

        def work(entry: Any) -> Outcome:
            kernel = _Kernel.of(job.entries[0], entry)
            if job.describe:
                return Outcome(tools, source_info=_describe(kernel, job.unit.constants))
            return _compile(kernel, job, target, tools)

        return run_job(job, sandbox, tools, work)


BACKEND = Triton()


def _check_against_autotuner(table: Setting, info: SourceInfo) -> None:
    """The recipe's `tune` replaces the function's configs, and does not add to them."""
    given = {**table["params"].table(), **table["tune"].table()}
    if not table["tune"] and (both := [name for name in info.tune.names if name in given]):
        raise given[both[0]].error(
            "@triton.autotune sets this too. To replace its configs, list the candidates in `tune`."
        )
    read = set(re.findall(r"\w+", repr([table[key].value for key in EXPRESSION_LISTS])))
    if table["tune"] and (lost := [n for n in info.tune.names if n in read - given.keys()]):
        raise table["tune"].error(
            f"this replaces the configs of @triton.autotune, so it must list {lost[0]} too."
        )
    if info.filters and not table["where"] and not table["tune"]:
        raise table.error(
            f"`prune_configs_by` runs {', '.join(info.filters)}, and a bundle holds no Python. "
            "Restate it as `where`, or set where = [] if every config is valid for every call."
        )


@dataclass(frozen=True)
class _TargetDriver:
    """Stands in for Triton's driver, which sources and `tl.target_info` ask for the target."""

    target: Any

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        return importlib.import_module("torch").device("cuda", 0)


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
            raise Rejected(f"{name} is a Gluon kernel, which kbundle does not compile.")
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

    def arguments(self, given: Mapping[str, Value]) -> list[Any]:
        """The parameters that a call passes: those that are no constexpr and have no value."""
        for name in self.heuristics:
            if name not in given:
                raise Rejected(
                    f"@triton.heuristics sets {name} of {self.name}, and a bundle holds no Python. "
                    f"List its values in `params`, and restate the rule in `infer`."
                )
        for name in given.keys() & _RECIPE_KEYS.keys():
            raise Rejected(f"{name} is no parameter here. Set {_RECIPE_KEYS[name]} = true instead.")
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
        raise Rejected(f"A config of {kernel.name} sets {unknown[0]}, which kbundle does not know.")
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
        return _NONE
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
    return None if value == _NONE else value


def _compile(kernel: _Kernel, job: Job, target: Any, tools: Toolchain) -> Outcome:
    import triton

    function, declared = kernel.function, dict(job.unit.program.signature)
    given = {name: _from_value(value) for name, value in job.unit.constants.items()}
    passed = {p.name: _parameter(p, declared) for p in kernel.arguments(job.unit.constants)}
    values = {**kernel.defaults, **given}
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
    with _captured_stderr() as log:
        try:
            compiled = triton.compile(source, target=target, options=options)
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise _compile_failure(error, kernel, log) from None
    facts, image = compiled.metadata, compiled.asm["cubin"]
    if (facts.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:
        raise Rejected(
            f"It needs {facts.tmem_size} columns of tensor memory and there are "
            f"{_TENSOR_MEMORY_COLUMNS}. Use smaller blocks."
        )
    unwritten = _unwritten(compiled.asm["ttir"])
    parameters = [
        replace(parameter, const=parameter.kind == "pointer" and index in unwritten)
        for index, parameter in enumerate(passed.values())
    ]
    for size in (facts.global_scratch_size, facts.profile_scratch_size):
        parameters.append(Parameter("scratch", "*i8", 0, 8, scratch=size))
    cubin = Cubin(image, job.unit.target)
    described = replace(
        with_parameters(
            cubin.function(facts.name, ()), cubin.parameter_slots(facts.name), parameters
        ),
        block=(32 * facts.num_warps, 1, 1),
        cluster=(facts.num_ctas, 1, 1) if facts.num_ctas > 1 else None,
        dynamic_shared=facts.shared,
        grid_scale=facts.num_ctas,
    )
    # Triton brings two assemblers and picks one by target. PTX 8 is CUDA 12, and 9 is 13.
    cuda = int(re.findall(r"^\.version (\d+)", compiled.asm["ptx"], re.MULTILINE)[0]) + 4
    return Outcome(tools, Module(image, cuda), {job.entries[0]: described}, note=_note(kernel))


def _parameter(argument: Any, declared: Mapping[str, str]) -> Parameter:
    name = argument.name
    if not (text := declared.get(name, argument.annotation_type)):
        raise Rejected(f'signature: {name} has no type. Add {name} = "*fp32", "i32" or the like.')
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
        return Parameter("pointer", match[1] + _TYPES[dtype], 0, 8, dtype, multiple_of=step)
    if step > 1 and "int" not in dtype:
        raise Rejected(f"signature.{name}: only pointers and integers take :{step}. Remove it.")
    return Parameter("scalar", _TYPES[dtype], 0, DTYPES[dtype].size, dtype, multiple_of=step)


def _unwritten(ttir: str) -> set[int]:
    """The positions of the arguments from which no written address can derive.

    An operation that is not known here counts as writing every operand. Values that pass through
    control flow are not told apart: if one of them is written, all are.
    """
    sources: defaultdict[str, set[str]] = defaultdict(set)
    arguments: list[str] = []
    written: list[str] = []
    for line in ttir.splitlines():
        values, operation = _VALUE.findall(line), _OPERATION.findall(line)[0]
        if operation == "tt.func":
            arguments = values if "tt.func public" in line else arguments
        elif operation.startswith(("scf.", "cf.")) or not operation:
            sources["control"].update(values)
            for value in values:
                sources[value].add("control")
        elif operation in _VIEWS:
            sources[values[0]].add(values[1])
        elif operation in _STORES:
            written.append(_VALUE.findall(line.partition(operation)[2])[0])
        elif operation not in _LOADS and ("!tt.ptr" in line or "tensordesc" in line):
            written += values
    for value in written:
        written += sources.pop(value, ())
    return {index for index, value in enumerate(arguments) if value not in written}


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
    return f"`kbundle tune` races {kernel.name} without its autotuner's {listing(unused)}."


@contextmanager
def _captured_stderr() -> Iterator[IO[bytes]]:
    """MLIR writes its diagnostics to the descriptor, and raises only "PassManager::run failed"."""
    with tempfile.TemporaryFile() as log:
        saved = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(saved, 2)
            os.close(saved)


def _compile_failure(error: BaseException, kernel: _Kernel, log: IO[bytes]) -> Exception:
    from triton.compiler.errors import CompilationError

    if "`ptxas` failed with error code -" in str(error):
        return CrashError(str(error).splitlines()[0])
    # An error in a helper is wrapped once for each call that leads to it.
    while isinstance(error, CompilationError) and isinstance(error.__cause__, CompilationError):
        error = error.__cause__
    if isinstance(error, CompilationError):
        cause = error.error_message or str(error.__cause__ or "") or type(error).__name__
        return Rejected(f"{_place(error, kernel)}: {cause}")
    log.seek(0)
    diagnostics = re.findall(r".*error: .*", log.read().decode(errors="replace"))
    text = re.sub(r"\S+\.ptx,? |Repro command: .*", "", str(error)).strip()
    return Rejected("\n".join([f"{kernel.name}: {text}", *diagnostics[:3]]))


def _place(error: Any, kernel: _Kernel) -> str:
    """Triton numbers lines from the `def`, and names no file."""
    lines, number = (error.src or "").splitlines(), getattr(error.node, "lineno", 0)
    if not 0 < number <= len(lines):
        return kernel.name
    text = lines[number - 1].strip()
    if error.src != kernel.function.src:
        return f"{lines[0].removeprefix('def ').partition('(')[0]}, in `{text}`"
    source, first = inspect.getsourcelines(kernel.function.fn)
    first += next(index for index, line in enumerate(source) if line.lstrip().startswith("def "))
    return f"{kernel.function.fn.__code__.co_filename}:{first + number - 1}: in `{text}`"
