"""The back end for cuTile, through its export API and the `cutile_python_v1` calling convention.

An array is passed as its address, then its shape, then its strides. The compiled code assumes only
what the signature states, and that an array is contiguous unless the recipe lists it in `strided`.
"""

import ast
import inspect
import io
import math
import os
import re
import shutil
import subprocess
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from kbundle.binaries.cubin import Cubin, as_tile_kernel
from kbundle.compiler.jobs import CrashError, Job, Outcome, Toolchain
from kbundle.compiler.python.backend import PythonBackend
from kbundle.compiler.python.loading import Rejected, run_job, set_environment
from kbundle.compiler.python.parameters import parse_multiple, with_parameters
from kbundle.compiler.sandbox import Sandbox
from kbundle.model.candidates import Value
from kbundle.model.code import Module, Parameter
from kbundle.model.dtypes import DTYPES, dtype_named
from kbundle.model.errors import listing
from kbundle.model.recipe import Program
from kbundle.model.source_info import SourceInfo
from kbundle.system.versions import ABSENT, installed_version, release, require_version

_OLDEST = {"cuda-tile": "1.9", "tileiras": "13.2"}
_WHEELS = ("nvidia-cuda-tileiras", "nvidia-cuda-nvcc", "nvidia-nvvm")
_HINTS = ("num_ctas", "occupancy", "opt_level", "num_worker_warps")
_TYPE = re.compile(r"\s*([\w ]+?)\s*(?:\[([^]]*)\]\s*(?::\s*(\d{1,10})\s*)?)?")
_AXIS = re.compile(r"\s*:\s*(\d{1,10})?\s*")


class CuTile(PythonBackend):
    name = "cutile"
    tools = tuple(_OLDEST)
    passes_extents = True

    def toolchain(self, program: Program) -> Toolchain:
        return {
            tool: require_version(program.source, tool, self.version(tool), old, self.name)
            for tool, old in _OLDEST.items()
        }

    def version(self, tool: str) -> str:
        if tool == "tileiras":
            return _tileiras()
        return installed_version(tool) if tool == "cuda-tile" else ABSENT

    def run(self, job: Job, sandbox: Sandbox) -> Outcome:
        tools, name = self.toolchain(job.unit.program), job.entries[0]
        temporary = sandbox.scratch / "cutile"
        shutil.rmtree(temporary, ignore_errors=True)
        temporary.mkdir()
        set_environment(CUDA_TILE_CACHE_DIR="off", CUDA_TILE_TEMP_DIR=str(temporary))
        import cuda.tile as ct

        def work(kernel: Any) -> Outcome:
            if not isinstance(kernel, ct.kernel):
                raise Rejected(f"{name} is not a @cuda.tile.kernel function. Name one as `entry`.")
            passed = _arguments(name, kernel, job.unit.constants)
            if job.describe:
                names = (*kernel._annotated_function.pysig.parameters, *_HINTS)
                return Outcome(tools, source_info=SourceInfo(args=tuple(passed), constants=names))
            return _compile(kernel, passed, job, tools)

        return run_job(job, sandbox, tools, work)


BACKEND = CuTile()


@cache
def _tileiras() -> str:
    """Return the version of the tileiras that cuTile will use.

    That is the wheels' tileiras if their versions agree, and otherwise a toolkit's.
    """
    wheels = [installed_version(name) for name in _WHEELS]
    if ABSENT not in wheels and len(set(map(release, wheels))) == 1:
        return wheels[0]
    homes = filter(None, [os.environ.get("CUDA_HOME"), "/usr/local/cuda"])
    folders = [os.environ.get("PATH", ""), *(f"{home}/bin" for home in homes)]
    if program := shutil.which("tileiras", path=os.pathsep.join(folders)):
        with suppress(OSError, IndexError):
            answer = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
            return str(re.findall(r"\bV(\d+\.\d+\.\d+)", answer)[0])
    return ABSENT


def _arguments(name: str, kernel: Any, given: Mapping[str, Value]) -> dict[str, Any]:
    """Return the annotation of each parameter that a call passes."""
    function, passed = kernel._annotated_function, {}
    for argument, node in zip(
        function.pysig.parameters, function.parameter_annotations, strict=True
    ):
        if node.KIND != "leaf" or node.list:
            raise Rejected(f"{name} takes {argument} as a tuple or list. Pass its items singly.")
        if node.array and (node.array.static_shape_dims or node.array.static_stride_dims):
            raise Rejected(
                f"{name} has `static_shape_dims` or `static_stride_dims` on {argument}, which are "
                "not supported. Take that extent as a ct.Constant."
            )
        if argument not in given:
            passed[argument] = node
    if unset := [argument for argument, node in passed.items() if node.constant]:
        raise Rejected(f"{name} needs a value for {listing(unset)}. Add it to `params` or `tune`.")
    return passed


def _compile(kernel: Any, passed: Mapping[str, Any], job: Job, tools: Toolchain) -> Outcome:
    import cuda.tile as ct
    from cuda.tile import compilation

    program, given = job.unit.program, job.unit.constants
    function = kernel._annotated_function.pyfunc
    constraints, parameters = [], []
    unwritten = _unwritten(function)
    for name in inspect.signature(function).parameters:
        if name not in passed:
            constraints.append(given[name])
            continue
        constraint, (first, *hidden) = _constraint(name, passed[name], program)
        constraints.append(constraint)
        parameters += [replace(first, const=first.kind == "pointer" and name in unwritten), *hidden]
    symbol, file = re.sub(r"\W", "_", function.__name__, flags=re.ASCII), io.BytesIO()
    try:
        if hints := {name: given[name] for name in _HINTS if name in given}:
            kernel = kernel.replace_hints(**hints)
        convention = compilation.CallingConvention.cutile_python_v1()
        compilation.export_kernel(
            kernel,
            [compilation.KernelSignature(constraints, convention, symbol)],
            file,
            gpu_code=f"sm_{job.unit.target.sm}",
            output_format="cubin",
            debug_info="none",
        )
    except (ct.TileError, TypeError, ValueError, OverflowError) as error:
        if str(error).startswith("Return code -"):
            raise CrashError(f"tileiras: {str(error).splitlines()[0].lower()}") from None
        if "--gpu-name option" in str(error):
            raise Rejected(
                f"tileiras {tools['tileiras']} cannot compile for sm_{job.unit.target.sm}. "
                "Give this kernel `targets` of its own, or install a newer tileiras."
            ) from None
        raise Rejected(str(error)) from None
    cubin = Cubin(image := file.getvalue())
    described = with_parameters(
        cubin.function(symbol, ()), cubin.parameter_slots(symbol), parameters
    )
    cuda = int(tools["tileiras"].partition(".")[0])
    return Outcome(tools, Module(image, cuda), {job.entries[0]: as_tile_kernel(described)})


def _constraint(name: str, node: Any, program: Program) -> tuple[Any, list[Parameter]]:
    """Return what cuTile may assume of an argument, and the parameters that pass and check it."""
    import cuda.tile as ct
    from cuda.tile import compilation

    annotated = node.scalar.dtype.name if node.scalar else ""
    if not (text := dict(program.signature).get(name, annotated)):
        raise Rejected(
            f'signature: {name} has no type. Add {name} = "fp32[:, :]", "i32" or the like.'
        )
    match = _TYPE.fullmatch(text)
    dtype = dtype_named(match[1]) if match else None
    element = getattr(ct, "bool_" if dtype == "bool" else dtype or "", None)
    axes = [_AXIS.fullmatch(axis) for axis in match[2].split(",")] if match and match[2] else []
    if not match or not dtype or element is None or not all(axes):
        raise Rejected(
            f'signature.{name}: {text!r} is not a type. Write one like "i32", "fp32[:]" or '
            '"fp16[:, :8]:16".'
        )
    if match[2] is None:
        scalar = Parameter("scalar", text, 0, DTYPES[dtype].size, dtype)
        return compilation.ScalarConstraint(element), [scalar]
    strided, alignment = name in program.strided, parse_multiple(name, match[3])
    lengths = [parse_multiple(name, axis[1]) for axis in axes if axis]
    strides = [
        1 if strided else min(math.prod(lengths[axis + 1 :]), 1 << 30) for axis in range(len(axes))
    ]
    index = node.array.index_dtype if node.array else ct.int32
    constraint = compilation.ArrayConstraint(
        element,
        len(axes),
        index_dtype=index,
        stride_lower_bound_incl=0,
        # Assume that arrays do not overlap, as cuTile's own launcher does.
        alias_groups=(),
        may_alias_internally=False,
        stride_constant=None if strided or not axes else [None] * (len(axes) - 1) + [1],
        stride_divisible_by=strides,
        shape_divisible_by=lengths,
        base_addr_divisible_by=alignment,
    )
    size = DTYPES[index.name].size
    return constraint, [
        Parameter("pointer", text, 0, 8, dtype, multiple_of=alignment, any_strides=strided),
        *(
            Parameter("shape", index.name, 0, size, None, multiple_of=step, axis=axis)
            for axis, step in enumerate(lengths)
        ),
        *(
            Parameter("stride", index.name, 0, size, None, multiple_of=step, axis=axis)
            for axis, step in enumerate(strides)
        ),
    ]


def _unwritten(function: Any) -> set[str]:
    """Return the arguments that the kernel uses only in loads, or to read their shape or dtype."""
    import cuda.tile as ct

    code = function.__code__
    nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {n.id for n in nodes if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)}
    bound |= {*code.co_varnames, *code.co_cellvars, *code.co_freevars}

    def resolve(node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return getattr(resolve(node.value), node.attr, None)
        is_global = isinstance(node, ast.Name) and node.id not in bound
        return function.__globals__.get(ast.unparse(node)) if is_global else None

    harmless = []
    for node in nodes:
        if isinstance(node, ast.Attribute) and node.attr in ("shape", "strides", "dtype", "ndim"):
            harmless.append(node.value)
        elif isinstance(node, ast.Call):
            callee = resolve(node.func)
            if any(callee is reader for reader in (ct.load, ct.gather, ct.num_tiles)):
                harmless += node.args[:1]
    others = {node.id for node in nodes if isinstance(node, ast.Name) and node not in harmless}
    return set(inspect.signature(function).parameters) - others
