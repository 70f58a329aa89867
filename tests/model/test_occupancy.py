"""kbundle's occupancy against NVIDIA's own calculator, on the devices that libcu++ describes."""

import itertools
import shutil
import subprocess
from pathlib import Path

import pytest
from cuda.pathfinder import find_nvidia_header_directory

from kbundle.model.code import Function
from kbundle.model.devices import typical_device
from kbundle.model.occupancy import blocks_per_sm
from kbundle.model.targets import KNOWN_CAPABILITIES

CALCULATOR = """
#include <cstdio>
#include <cuda/devices>
#include <cuda_occupancy.h>

// The headers name this function of the CUDA runtime, and the calculator never calls it.
const char* cudaGetErrorString(cudaError_t) { return ""; }

int main() {
    int sm, registers, threads, shared;
    while (scanf("%d%d%d%d", &sm, &registers, &threads, &shared) == 4) {
        auto traits = cuda::arch_traits_for(cuda::compute_capability{sm});
        cudaOccDeviceProp device;
        device.computeMajor = sm / 10;
        device.computeMinor = sm % 10;
        device.maxThreadsPerBlock = 1024;
        device.maxThreadsPerMultiprocessor = traits.max_threads_per_multiprocessor;
        device.regsPerBlock = device.regsPerMultiprocessor = 65536;
        device.warpSize = 32;
        device.sharedMemPerBlock = 48 * 1024;
        device.sharedMemPerMultiprocessor = traits.max_shared_memory_per_multiprocessor;
        device.sharedMemPerBlockOptin = traits.max_shared_memory_per_block_optin;
        device.reservedSharedMemPerBlock = traits.reserved_shared_memory_per_block;
        device.numSms = 1;
        cudaOccFuncAttributes function;
        function.maxThreadsPerBlock = 1024;
        function.numRegs = registers;
        cudaOccDeviceState state;
        cudaOccResult result;
        if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &device, &function, &state,
                                                    threads, shared))
            return 1;
        printf("%d\\n", result.activeBlocksPerMultiprocessor);
    }
}
"""


def test_blocks_an_sm_are_those_of_nvidias_calculator(tmp_path):
    runtime, cccl = map(find_nvidia_header_directory, ("cudart", "cccl"))
    traits = Path(cccl or "", "cuda/__device/arch_traits.h")
    if not shutil.which("c++") or not traits.exists() or "sm_107" not in traits.read_text():
        pytest.skip("needs a C++ compiler, and CUDA headers that know every capability")
    (tmp_path / "main.cpp").write_text(CALCULATOR)
    flags = "-std=c++17 -w -DCCCL_DISABLE_EXCEPTIONS"
    build = ["c++", *flags.split(), f"-I{runtime}", f"-I{cccl}", "main.cpp", "-ldl"]
    subprocess.run(build, cwd=tmp_path, check=True)
    sizes = (8, 33, 64, 168), (1, 64, 100, 384, 1024), (0, 2100, 3900, 6200, 40000)
    cases = list(itertools.product((*KNOWN_CAPABILITIES, 88), *sizes))
    lines = "\n".join(" ".join(map(str, case)) for case in cases)
    theirs = subprocess.check_output(tmp_path / "a.out", input=lines, text=True).split()
    for case, expected in zip(cases, theirs, strict=True):
        sm, registers, threads, shared = case
        function, most = Function("k", (), "", 0, registers), typical_device(sm).max_shared
        assert blocks_per_sm(sm, most, function, threads, shared) == int(expected), case
