"""A JIT that knows nothing of kbundle: CUDA C++ text, specialised by macros, compiled by NVRTC.

A kernel is `extern "C" __global__ void NAME(float* x, int n)`. `N_MULTIPLE` is 16 if `n` is one.
"""

import ctypes
import subprocess
import sys

from cuda.bindings import driver, nvrtc

__version__ = "1.0"


class ToyError(Exception):
    pass


def compile_cubin(text, macros, sm):
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"toy.cu", 0, [], [])
    flags = [f"-arch=sm_{sm}", *(f"-D{name}={value}" for name, value in macros.items())]
    if nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])[0]:
        nvrtc.nvrtcGetProgramLog(program, log := bytes(nvrtc.nvrtcGetProgramLogSize(program)[1]))
        raise ToyError(log.decode().strip("\0"))
    nvrtc.nvrtcGetCUBIN(program, cubin := bytes(nvrtc.nvrtcGetCUBINSize(program)[1]))
    return cubin


class Kernel:
    def __init__(self, name, text):
        self.name, self.text, self._built = name, text, {}
        self.place = (caller := sys._getframe(1)).f_code.co_filename, caller.f_lineno

    def __call__(self, x, n, **constants):
        key = n % 16 == 0, *constants.items()
        if key not in self._built:
            self._built[key] = self.build(16 if key[0] else 1, constants)
        self._built[key](-(-n // constants["BLOCK"]), x, n)

    def build(self, multiple, constants):
        """Gives a function that launches."""
        driver.cuInit(0)
        driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
        cubin = compile_cubin(self.text, {"N_MULTIPLE": multiple, **constants}, 90)
        _, module = driver.cuModuleLoadData(cubin)
        _, function = driver.cuModuleGetFunction(module, self.name.encode())

        def launch(blocks, x, n):
            shape, types = (blocks, 1, 1, constants["BLOCK"], 1, 1), (ctypes.c_uint64, ctypes.c_int)
            assert not driver.cuLaunchKernel(function, *shape, 0, 0, ((x, n), types), 0)[0]

        return launch


class Tuned:
    """Tries every config at the first call with a key, and keeps the one that `clock` favours."""

    def __init__(self, kernel, configs, clock=lambda config: 0):
        self.kernel, self.configs, self.clock, self._best = kernel, configs, clock, {}

    def __call__(self, key, x, n):
        if key not in self._best:
            entrants = self.entrants(key, x, n)
            for config in entrants if len(entrants) > 1 else ():
                self.kernel(x, n, **config)
            self._best[key] = min(entrants, key=self.clock)
        self.kernel(x, n, **self._best[key])

    def entrants(self, key, x, n):
        return self.configs


def generate(template, size):
    """Traces a function that writes a kernel's text, and gives a function that launches it."""
    kernel = Kernel(template.__name__, template(size))
    return lambda x: kernel(x, 64, BLOCK=size)


def plan(function, **options):
    """Makes host code of the Python that a function writes. That needs the C compiler."""
    return load_plan(write_plan(function, options))


def write_plan(function, options):
    subprocess.run(["cc", "--version"], check=True, capture_output=True)
    print("planned", file=sys.stderr)
    return function(**options)


def load_plan(text):
    return lambda **names: exec(text, names)


def pads(size, clock):
    """Chooses by its own timer, which gives the time of each choice."""
    return clock(True) < clock(False)
