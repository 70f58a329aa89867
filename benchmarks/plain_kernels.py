"""Ten files of plain `extern "C"` kernels, stamped by macros, as tensor libraries write them."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

FLOATS = {"f16": "__half", "bf16": "__nv_bfloat16", "f32": "float", "f64": "double"}
TYPES = {**FLOATS, "u8": "uint8_t", "u32": "uint32_t", "i64": "int64_t"}
INDEXES = {"u8": "uint8_t", "u32": "uint32_t", "i64": "int64_t"}

COMMON = r"""#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>

#define KERNEL(name, ...) \
    extern "C" __global__ void name(size_t n, int rank, const size_t* layout, __VA_ARGS__)
#define EACH(i) for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < n; \
                     i += blockDim.x * gridDim.x)

__device__ inline unsigned strided(unsigned i, int rank, const size_t* layout) {
    if (!layout) return i;
    unsigned offset = 0;
    for (int axis = rank - 1; axis >= 0; --axis) {
        offset += i % unsigned(layout[axis]) * unsigned(layout[rank + axis]);
        i /= unsigned(layout[axis]);
    }
    return offset;
}
#define AT(x) float(x[strided(i, rank, layout)])

template <class Op> __device__ float across_block(float value, Op op) {
    __shared__ float parts[32];
    for (int step = 16; step; step /= 2) value = op(value, __shfl_xor_sync(~0u, value, step));
    if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = value;
    __syncthreads();
    for (int warp = 0; warp < blockDim.x / 32; ++warp) value = op(value, parts[warp]);
    return value;
}
"""
_UNARY = "expf logf sinf cosf tanhf erff sqrtf rsqrtf fabsf ceilf floorf roundf exp2f log2f"
_UNARY += " log1pf expm1f atanf asinf acosf sinhf coshf cbrtf truncf normcdff"
_BINARY = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_COMPARE = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FOLDS = {"sum": "a + b", "prod": "a * b", "max": "fmaxf(a, b)", "min": "fminf(a, b)"}

_Kernel = tuple[str, str, str]
"""A name, the parameters after the common ones, and a body."""


def write(folder: Path) -> dict[str, list[str]]:
    """Returns each file's kernels, the file with the most first."""
    (folder / "common.cuh").write_text(COMMON)
    files: dict[str, list[_Kernel]] = {}
    for file, kernel in _kernels():
        files.setdefault(f"{file}.cu", []).append(kernel)
    for file, kernels in files.items():
        lines = (f"KERNEL({name}, {parameters}) {{ {body} }}" for name, parameters, body in kernels)
        (folder / file).write_text("\n".join(['#include "common.cuh"', *lines, ""]))
    largest = sorted(files, key=lambda file: -len(files[file]))
    return {file: [name for name, _, _ in files[file]] for file in largest}


def _kernels() -> Iterator[tuple[str, _Kernel]]:
    for (tag, t), op in product(FLOATS.items(), _UNARY.split()):
        yield "unary", (f"{op}_{tag}", f"const {t}* x, {t}* y", f"EACH(i) y[i] = {op}(AT(x));")
    for tag, t in TYPES.items():
        one, two = f"const {t}* x, {t}* y", f"const {t}* x, const {t}* z"
        for file, out, table in (("binary", t, _BINARY), ("compare", "uint8_t", _COMPARE)):
            for name, op in table.items():
                body = f"EACH(i) y[i] = AT(x) {op} AT(z);"
                yield file, (f"{name}_{tag}", f"{two}, {out}* y", body)
                body = f"EACH(i) y[i] = AT(x) {op} z;"
                yield file, (f"{name}_scalar_{tag}", f"const {t}* x, {out}* y, float z", body)
        for to, u in TYPES.items():
            yield "cast", (f"cast_{tag}_{to}", f"const {t}* x, {u}* y", "EACH(i) y[i] = AT(x);")
        for name, fold in _FOLDS.items():
            body = f"auto op = [](float a, float b) {{ return {fold}; }}; float own = x[0];"
            body += " EACH(i) own = op(own, AT(x)); y[blockIdx.x] = across_block(own, op);"
            yield "reduce", (f"reduce_{name}_{tag}", one, body)
            for window in (2, 3, 4):
                body = f"EACH(j) {{ float a = x[j]; for (int k = 1; k < {window}; ++k) {{"
                body += f" unsigned i = j + k; float b = AT(x); a = {fold}; }} y[j] = a; }}"
                yield "pool", (f"pool{window}_{name}_{tag}", one, body)
        for by, index in INDEXES.items():
            ids = f"const {index}* ids"
            for name, body in {
                "gather": "y[i] = x[ids[strided(i, rank, layout)]];",
                "scatter": "y[ids[i]] = AT(x);",
                "index_add": "y[ids[i]] = float(y[ids[i]]) + AT(x);",
                "select": "y[i] = x[ids[i / rank] * rank + i % rank];",
            }.items():
                yield "indexing", (f"{name}_{by}_{tag}", f"{ids}, {one}", f"EACH(i) {body}")
            body = "EACH(i) y[i] = ids[i] ? AT(x) : AT(z);"
            yield "ternary", (f"where_{by}_{tag}", f"{ids}, {two}, {t}* y", body)
        body = "EACH(i) y[i] = AT(x) * a + b;"
        yield "affine", (f"affine_{tag}", f"{one}, float a, float b", body)
        yield "fill", (f"fill_{tag}", f"{t}* y, float a", "EACH(i) y[i] = a;")
        yield "fill", (f"copy_{tag}", one, "EACH(i) y[i] = AT(x);")
