"""What NVIDIA's own clients hear from the stand-ins for NVML and nvidia-smi."""

import os
import subprocess
import sys
import textwrap
import uuid

import pytest

from kbundle.dryrun import management
from kbundle.model.devices import BUILT_IN, Profile

SECOND_UUID = "GPU-" + str(uuid.UUID(bytes=b"kbundle-dry-run\x01"))
PYNVML = f"""
from pynvml import *

UUID = {SECOND_UUID!r}

def status(function, *arguments):
    try:
        function(*arguments)
    except NVMLError as error:
        return error.value

nvmlInit()
gpu = nvmlDeviceGetHandleByIndex(1)
"""


@pytest.fixture
def run(tmp_path):
    def run(*command, profile=BUILT_IN["h100"], status=0):
        variables = management.environment(profile, 2, tmp_path / "with space", os.environ)
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return run


@pytest.fixture
def python(run):
    return lambda *parts, **options: run(
        sys.executable, "-c", "".join(map(textwrap.dedent, parts)), **options
    )


def test_nvml_describes_the_card(python):
    program = """
        assert nvmlDeviceGetCount() == 2
        assert nvmlDeviceGetName(gpu) == "NVIDIA H100 80GB HBM3"
        assert nvmlDeviceGetCudaComputeCapability(gpu) == (9, 0)
        assert nvmlDeviceGetArchitecture(gpu) == NVML_DEVICE_ARCH_HOPPER
        assert nvmlDeviceGetMaxClockInfo(gpu, NVML_CLOCK_SM) == 1980
        assert nvmlDeviceGetClockInfo(gpu, NVML_CLOCK_MEM) == 2619
        assert nvmlDeviceGetMemoryBusWidth(gpu) == 5120
        for version in (None, nvmlMemory_v2):
            memory = nvmlDeviceGetMemoryInfo(gpu, version)
            assert (memory.total, memory.free, memory.used) == (79 << 30, 79 << 30, 0)
        assert nvmlDeviceGetMigMode(gpu) == [0, 0]
        assert nvmlDeviceGetComputeRunningProcesses(gpu) == []
        assert nvmlDeviceGetUtilizationRates(gpu).gpu == 0
        assert (nvmlSystemGetDriverVersion(), nvmlSystemGetCudaDriverVersion()) == ("595.00", 13020)
    """
    python(PYNVML, program)


def test_a_gpu_is_found_by_its_uuid_and_its_address(python):
    program = """
        pci = nvmlDeviceGetPciInfo(gpu)
        assert (pci.domain, pci.bus, pci.device, pci.busId) == (0, 2, 0, "00000000:02:00.0")
        assert nvmlDeviceGetUUID(gpu) == UUID
        assert nvmlDeviceGetIndex(nvmlDeviceGetHandleByUUID(UUID)) == 1
        for address in (pci.busId, "0000:02:00.0", "02:00.0"):
            assert nvmlDeviceGetIndex(nvmlDeviceGetHandleByPciBusId(address)) == 1
    """
    python(PYNVML, program)


def test_nvml_refuses_what_it_cannot_answer(python):
    program = """
        assert status(nvmlDeviceGetHandleByIndex, 2) == NVML_ERROR_INVALID_ARGUMENT
        assert status(nvmlDeviceGetHandleByUUID, UUID[:-1] + "2") == NVML_ERROR_NOT_FOUND
        assert status(nvmlDeviceGetHandleByPciBusId, "0000:03:00.0") == NVML_ERROR_NOT_FOUND
        assert status(nvmlDeviceGetMemoryInfo, gpu, 1) == NVML_ERROR_ARGUMENT_VERSION_MISMATCH
        assert status(nvmlDeviceGetTemperature, gpu, 0) == NVML_ERROR_NOT_SUPPORTED
        nvmlInit()
        nvmlShutdown()
        assert status(nvmlDeviceGetCount) is None
        nvmlShutdown()
        assert status(nvmlDeviceGetCount) == status(nvmlShutdown) == NVML_ERROR_UNINITIALIZED
    """
    python(PYNVML, program)


@pytest.mark.parametrize(
    ("card", "answers"),
    [
        ("h100", "18 True True 3"),
        ("a100", "12 True True 0"),
        ("l4", "0 False True 0"),
        ("rtx4090", "0 False False 0"),
    ],
)
def test_nvml_has_the_cards_links(python, card, answers):
    program = """
        from ctypes import byref

        first = nvmlDeviceGetHandleByIndex(0)
        links = [n for n in range(64) if not status(nvmlDeviceGetNvLinkState, gpu, n)]
        for link in links:
            assert nvmlDeviceGetNvLinkState(gpu, link)
            assert nvmlDeviceGetNvLinkCapability(gpu, link, NVML_NVLINK_CAP_P2P_SUPPORTED)
            assert nvmlDeviceGetNvLinkRemoteDeviceType(gpu, link) == NVML_NVLINK_DEVICE_TYPE_SWITCH
        fabric = c_nvmlGpuFabricInfoV_t()
        fabric.status = 1
        nvmlDeviceGetGpuFabricInfoV(gpu, byref(fabric))
        assert not fabric.status and not any(fabric.clusterUuid)
        ways = NVML_P2P_CAPS_INDEX_NVLINK, NVML_P2P_CAPS_INDEX_WRITE
        work = [nvmlDeviceGetP2PStatus(first, gpu, way) == NVML_P2P_STATUS_OK for way in ways]
        print(len(links), *work, fabric.state)
    """
    assert python(PYNVML, program, profile=BUILT_IN[card]) == f"{answers}\n"


def test_cuda_bindings_hear_of_a_card_that_is_not_built_in(python):
    pytest.importorskip("cuda.bindings.nvml")
    program = """
        from cuda.bindings import nvml
        nvml.init_v2()
        gpu = nvml.device_get_handle_by_index_v2(0)
        print(nvml.device_get_name(gpu), nvml.device_get_cuda_compute_capability(gpu))
        print(nvml.device_get_memory_info_v2(gpu).total >> 30)
    """
    card = Profile.typical("NVIDIA RTX A6000", 86, 84)
    assert python(program, profile=card) == "NVIDIA RTX A6000 (8, 6)\n22\n"


def test_nvml_has_the_symbols_that_torch_insists_on(python):
    python("""
        import ctypes
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        nvml.nvmlInit, nvml.nvmlInit_v2, nvml.nvmlSystemGetCudaDriverVersion_v2
        nvml.nvmlDeviceGetHandleByPciBusId_v2, nvml.nvmlDeviceGetComputeRunningProcesses
        nvml.nvmlDeviceGetNvLinkRemoteDeviceType, nvml.nvmlDeviceGetNvLinkRemotePciInfo_v2
        nvml.nvmlDeviceGetGpuFabricInfoV
    """)


@pytest.mark.parametrize(
    ("words", "output"),
    [
        ("-i 0 --query-gpu=clocks.max.sm,clocks.mem --format=csv,noheader,nounits", "1980, 2619\n"),
        (
            "--query-gpu=index,memory.total,fan.speed --format=csv",
            "index, memory.total [MiB], fan.speed [%]\n0, 80896 MiB, [N/A]\n1, 80896 MiB, [N/A]\n",
        ),
        (f"--id={SECOND_UUID} --query-gpu compute_cap,index --format csv,noheader", "9.0, 1\n"),
        ("-L -i 0000:02:00.0", f"GPU 1: NVIDIA H100 80GB HBM3 (UUID: {SECOND_UUID})\n"),
    ],
)
def test_nvidia_smi_answers_queries(run, words, output):
    assert run("nvidia-smi", *words.split()) == output


def test_nvidia_smi_gives_the_versions_where_scripts_look_for_them(run):
    table = run("nvidia-smi")
    assert "Driver Version: 595.00    CUDA Version: 13.2" in table
    assert table.count("NVIDIA H100 80GB HBM3") == 2
    assert "CUDA Version        : 13.2" in run("nvidia-smi", "--version")


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("topo -m", "option topo"),
        ("-i 0 --lock-gpu-clocks=1,1", "option --lock-gpu-clocks"),
        ("-i", "value for -i"),
        ("-i 2", "GPU 2"),
        ("--query-gpu=colour --format=csv", "'colour'"),
        ("--query-gpu=name", "--format=csv"),
    ],
)
def test_nvidia_smi_refuses_the_rest_by_name(run, words, named):
    message = run("nvidia-smi", *words.split(), status=2)
    assert named in message
    assert "kbundle's dry run" in message


def test_search_paths_keep_what_they_had_and_gain_no_empty_element(tmp_path):
    variables = management.environment(BUILT_IN["t4"], 1, tmp_path, {"PATH": "/a:/b"})
    assert variables["PATH"].split(":") == [variables["LD_LIBRARY_PATH"], "/a", "/b"]


def test_with_no_c_compiler_only_nvml_is_left_out(run, tmp_path, cold_cache, monkeypatch):
    monkeypatch.setenv("CC", "/nonexistent/cc")
    assert "LD_LIBRARY_PATH" not in management.environment(BUILT_IN["t4"], 1, tmp_path, {})
    assert run("nvidia-smi", "-L").count("H100") == 2
