"""Launches a kernel through each library that runs nvcc, or through those that are named."""

import sys
from pathlib import Path

import torch

HERE = Path(__file__).parent
MODULE = """
#include <Python.h>
void launch();
static PyObject* run(PyObject*, PyObject*) { launch(); Py_RETURN_NONE; }
static PyMethodDef methods[] = {{"run", run, METH_NOARGS}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "a_module", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_a_module() { return PyModule_Create(&module); }
"""


def kernel(name):
    return f"__global__ void {name}(int* x) {{ *x = 1; }}\nvoid launch() {{ {name}<<<1, 1>>>(0); }}"


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, device="cuda", dtype=dtype)


def flashinfer():
    from flashinfer import packbits

    packbits(empty(64, dtype=torch.bool))


def deep_gemm():
    from deep_gemm import fp8_gemm_nt

    for m in (64, 1024):
        a = empty(m, 512, dtype=torch.float8_e4m3fn), empty(4, m).T
        b = empty(1024, 512, dtype=torch.float8_e4m3fn), empty(8, 4)
        fp8_gemm_nt(a, b, empty(m, 1024, dtype=torch.bfloat16))


def sglang():
    from sglang.kernels.ops.elementwise.add_constant import add_constant

    add_constant(empty(64, dtype=torch.int32), 7)


def load():
    from torch.utils.cpp_extension import load

    load("an_operator", [f"{HERE}/operator.cpp", f"{HERE}/kernels.cu"], is_python_module=False)
    torch.ops.an_operator.launch()


def load_inline():
    from torch.utils.cpp_extension import load_inline

    load_inline("a_module", MODULE, kernel("of_load_inline"), no_implicit_headers=True).run()


def tvm_ffi():
    from tvm_ffi.cpp import load_inline

    load_inline("a_function", cuda_sources=kernel("of_tvm_ffi"), functions="launch").launch()


if __name__ == "__main__":
    torch.cuda.init()
    parts = flashinfer, deep_gemm, sglang, load, load_inline, tvm_ffi
    for name in sys.argv[1:] or [part.__name__ for part in parts]:
        globals()[name]()
