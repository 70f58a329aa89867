"""Kernels that a program loads or links for itself run in a dry run, and are accounted for."""

import subprocess

import pytest

from kbundle.compiler.cuda.toolkit import find_nvcc

SOURCE = """
    __global__ void copy(const float *from, float *to) { *to = *from; }
    __global__ void placeholder() {}
    extern "C" void go() { placeholder<<<1, 1>>>(); }
"""
MAIN = """
    import os, shutil
    from ctypes import *
    import torch

    # As SGLang loads a module, and as DeepGEMM loads a cubin.
    library = CDLL(shutil.copy("built", "./staged.so"))
    os.remove("staged.so")
    library.go()

    cuda, module, count, name = CDLL("libcuda.so.1"), c_void_p(), c_uint(), c_char_p()
    assert not cuda.cuLibraryLoadFromFile(byref(module), b"a.cubin", None, None, 0, None, None, 0)
    assert not cuda.cuLibraryGetKernelCount(byref(count), module)
    assert not cuda.cuLibraryEnumerateKernels(kernels := (c_void_p * count.value)(), count, module)
    source, target = torch.ones(1, device="cuda"), torch.ones(1, device="cuda")
    pointers = [c_void_p(tensor.data_ptr()) for tensor in (source, target)]
    for kernel in map(c_void_p, kernels):
        assert not cuda.cuKernelGetName(byref(name), kernel)
        arguments = (c_void_p * 2)(*map(addressof, pointers)) if b"copy" in name.value else None
        assert not cuda.cuLaunchKernel(kernel, *[1] * 6, 0, None, arguments, None)
    assert (source.item(), target.item()) == (1, 0)

    import triton

    @triton.jit
    def nothing():
        pass

    nothing[(1,)]()
"""


@pytest.mark.skipif(find_nvcc() is None, reason="needs nvcc")
def test_a_deleted_library_and_an_enumerated_cubin_are_named_by_their_files(program):
    program.capture({"main.py": MAIN, "a.cu": SOURCE}, workload='readback = "zeros"')
    for flags in ("-cubin -o a.cubin", "-shared -Xcompiler=-fPIC -cudart=none -o built"):
        command = [find_nvcc().path, "-arch=sm_90", *flags.split(), "a.cu"]
        subprocess.run(command, cwd=program.folder, check=True)
    left = program.json("replay")["uncaptured"]
    assert {(item["kernel"], item["cause"].split(",")[0].rpartition("/")[2]) for item in left} == {
        ("_Z11placeholderv", "staged.so"),
        ("_Z11placeholderv", "a.cubin"),
        ("_Z4copyPKfPf", "a.cubin"),
    }
