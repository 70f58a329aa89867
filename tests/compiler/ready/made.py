"""Ready code, made by nvcc during the test, and projects that use it."""

import functools
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest

from kbundle.compiler.cuda import toolkit

needs_tools = pytest.mark.skipif(toolkit.find_nvcc() is None, reason="needs nvcc")
SOURCE = """
    #ifndef STEP
    #define STEP 1
    #endif
    __constant__ float gain = 2;
    __device__ int calls;
    enum class Mode { a, b };
    extern "C" __global__ void plain(float* x, float a, long long n) { x[n] = a * gain + STEP; }
    extern "C" __global__ void spare(int* x) { *x = calls++; }
    namespace ops {
    template <class T, unsigned N> __global__ void tile(const T* x, T* y, int n, Mode) {
        y[n] = *x * N;
    }
    template __global__ void tile<float, 4>(const float*, float*, int, Mode);
    }
"""
ONE = 'extern "C" __global__ void NAME(int* x) { *x = STEP; }'


@functools.cache
def nvcc(*flags, source=SOURCE):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cu").write_text(source)
        command = [toolkit.find_nvcc().path, *flags, "k.cu", "-o", "out"]
        subprocess.run(command, cwd=folder, check=True)
        return Path(folder, "out").read_bytes()


def cubin(target="sm_90"):
    return nvcc("-cubin", f"-arch={target}")


def ptx(target="sm_80"):
    return nvcc("-ptx", f"-arch={target}")


def one(name="put", step=1, target="sm_90"):
    """A cubin of one kernel. The assembler alone makes it, since that is quicker."""
    text = nvcc("-ptx", "-arch=sm_75", "-DSTEP=12345", source=ONE).decode()
    return ptxas(text.replace("NAME", name).replace("12345", str(step)).encode(), target)


@functools.cache
def ptxas(text, target):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_bytes(text)
        tool = Path(toolkit.find_nvcc().prefix, "bin", "ptxas")
        subprocess.run([tool, f"-arch={target}", "k.ptx", "-o", "out"], cwd=folder, check=True)
        return Path(folder, "out").read_bytes()


def fatbin(image, sm=90):
    """Of one cubin, which need not be whole, as NVIDIA's tools would insist."""
    member = struct.pack("<H2xIQI8xI32x", 2, 64, len(image), 0, sm) + image
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(member)) + member


def write(project, files, table, *, targets='["sm_90"]', calls=None):
    """`calls` is the workload's body, in which `k` is the library."""
    recipe = f"targets = {targets}\n"
    if calls:
        recipe += 'workloads.main.run = "python main.py"\n'
        opening = 'import kbundle, numpy as np\nk = kbundle.load("kernels.kbundle")\n'
        project.write({"main.py": opening + calls})
    table = "\n".join(line.strip() for line in table.splitlines())
    return project.write({**files, "kbundle.toml": f"{recipe}[kernels.k]\n{table}\n"})


def images(project, bundle="kernels.kbundle"):
    project.run("extract", bundle, folder := tempfile.mkdtemp(dir=project.folder.parent))
    return sorted(path.read_bytes() for path in Path(folder).rglob("*.cubin"))
