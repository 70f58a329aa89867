"""A small project that compiles in a blink, for tests that do not care what the kernels do."""

import textwrap

SOURCE = """
    #include "factor.h"

    template <class T, int THREADS>
    __global__ void scale(T* x, int n) {
        int i = blockIdx.x * THREADS + threadIdx.x;
        if (i < n) x[i] *= FACTOR;
    }

    extern "C" __global__ void fill(float* x, float value) { x[threadIdx.x] = value; }
    extern "C" __global__ void never_launched(int* x) { *x = 0x5eed; }
"""
RECIPE = """
    name = "demo"
    targets = ["sm_90"]

    [compile]
    include = ["include"]

    [kernels.scale]
    source = "kernels.cu"
    entry = "scale<{T}, {THREADS}>"
    args = ["x", "n"]
    params = { T = ["float", "int"] }
    infer = { T = "ctype(x)" }
    tune = { THREADS = [128, 256] }
    tune_by = ["pow2(n)"]
    where = ["n <= THREADS * 100"]
    grid = ["cdiv(n, THREADS)"]
    block = ["THREADS"]

    [kernels.fill]
    source = "kernels.cu"
    entry = "fill"
    args = ["x", "value"]
    grid = 1
    block = 32

    [workloads.main]
    run = ["python", "workload.py"]
"""
PRELUDE = """\
import kbundle
kernels = kbundle.load("demo.kbundle")
def scale(dtype, n):
    kernels["scale"](kbundle.empty(n, dtype), n)
"""
BUNDLE = "demo.kbundle"
BUILD = "kbundle-out/demo.all.kbundle"
TRACE = "kbundle-out/traces/main.h100.json"


def workload(body):
    """A program whose own lines start at line 5."""
    return PRELUDE + textwrap.dedent(body).lstrip("\n")


def write(project, body='scale("float32", 1000)'):
    return project.write(
        {
            "kbundle.toml": RECIPE,
            "kernels.cu": SOURCE,
            "include/factor.h": '#include "deep/two.h"\n#define FACTOR TWO\n',
            "include/deep/two.h": "#define TWO 2\n",
            "workload.py": workload(body),
        }
    )


def shipped(project, bundle=BUNDLE):
    """A bundle's candidates, each as its kernel, its parameters' values and its target."""
    listed = project.json("inspect", bundle)["candidates"]
    return {(item["kernel"], *item["params"].values(), item["target"]) for item in listed}
