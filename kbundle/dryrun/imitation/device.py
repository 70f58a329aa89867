"""Answers torch's questions about the device, and keeps it from any real one.

Where it can, it replaces the private function at the bottom, so that every public name for a
question gets the answer, whoever imported it first.
"""

import os
import warnings
from types import SimpleNamespace
from typing import Any

import torch

from kbundle.dryrun.errors import refusing
from kbundle.dryrun.imitation.blocks import usage
from kbundle.dryrun.imitation.placement import check_index
from kbundle.dryrun.imitation.tables import MAY_LACK
from kbundle.hooks.patching import patch
from kbundle.model.cards import torch_properties
from kbundle.model.devices import Profile

_CUDA_VERSION = "13.0"
_CUDNN_VERSION = 91900
"""For a build of torch that has neither."""
_IGNORED = """
    _cuda_init _cuda_synchronize _cuda_emptyCache _cuda_sleep _cuda_ipc_collect _host_emptyCache
    _cuda_resetAccumulatedMemoryStats _cuda_resetAccumulatedHostMemoryStats _cuda_setMemoryFraction
    _cuda_resetPeakHostMemoryStats _cuda_set_sync_debug_mode _cuda_clearCublasWorkspaces
    _cuda_record_memory_history _cuda_record_memory_history_legacy _accelerator_emptyCache
    _accelerator_emptyHostCache _accelerator_synchronizeDevice _accelerator_resetAccumulatedStats
    _accelerator_setAllocatorSettings _cuda_set_cudnn_benchmark_limit
"""
_REFUSED = {
    "_cuda_getCurrentBlasHandle": "give out a cuBLAS handle",
    "_cuda_getCurrentSolverHandle": "give out a cuSOLVER handle",
    "_cuda_cudaCachingAllocator_raw_alloc": "allocate raw device memory",
    "_cuda_jiterator_compile_and_launch_kernel": "launch a jiterator kernel",
    "_cuda_memorySnapshot": "take a snapshot of the allocator",
}


def install(profile: Profile) -> None:
    _hide_real_devices()
    properties = torch_properties(profile)
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}

    def memory_info(index: int = 0) -> tuple[int, int]:
        return max(properties.total_memory - usage.current, 0), properties.total_memory

    def get_properties(device: Any = None) -> SimpleNamespace:
        check_index(torch.cuda._get_device_index(device, optional=True))
        return properties

    patch(
        torch._C,
        MAY_LACK,
        **dict.fromkeys(_IGNORED.split(), ignore),
        **{name: refusing(what) for name, what in _REFUSED.items()},
        _cuda_getDeviceCount=lambda: 1,
        _cuda_getDevice=lambda: 0,
        _cuda_setDevice=check_index,
        _cuda_exchangeDevice=_exchange_device,
        _cuda_maybeExchangeDevice=_exchange_device,
        _cuda_getArchFlags=lambda: f"sm_{profile.sm}",
        _cuda_hasPrimaryContext=lambda index: True,
        _cuda_get_cudnn_benchmark_limit=lambda: 10,
        _cuda_get_sync_debug_mode=lambda: 0,
        _cuda_getAllocatorBackend=lambda: "native",
        _cuda_cudaCachingAllocator_is_enabled=lambda: True,
        _cuda_getMemoryFraction=lambda index: 1.0,
        _cuda_memoryStats=_memory_stats,
        _cuda_hostMemoryStats=dict,
        _cuda_resetPeakMemoryStats=_reset_peak,
        _accelerator_getAccelerator=lambda: torch.device("cuda"),
        _accelerator_getDeviceCapability=lambda index: {"supported_dtypes": dtypes},
        _accelerator_getDeviceIndex=lambda: 0,
        _accelerator_setDeviceIndex=check_index,
        _accelerator_exchangeDevice=_exchange_device,
        _accelerator_maybeExchangeDevice=_exchange_device,
        _accelerator_isAllocatorInitialized=lambda: True,
        _accelerator_getDeviceStats=_memory_stats,
        _accelerator_getMemoryInfo=memory_info,
        _accelerator_resetPeakStats=_reset_peak,
        _get_accelerator=lambda check=False: torch.device("cuda"),
    )
    patch(
        torch.cuda,
        ["_get_device_properties"],  # torch adds it as CUDA starts.
        _initialized=True,
        _cached_device_count=1,
        _is_in_bad_fork=lambda: False,
        _exchange_device=_exchange_device,
        # Dynamo wants two functions.
        _maybe_exchange_device=lambda index: _exchange_device(index),
        _get_device_properties=get_properties,
        get_device_properties=get_properties,
        _get_pynvml_handler=refusing("read the device's sensors"),
        _cudart=SimpleNamespace(
            cudaMemGetInfo=memory_info,
            cudaProfilerStart=lambda: 0,
            cudaProfilerStop=lambda: 0,
            cudaError=SimpleNamespace(success=0),
        ),
    )
    marks = dict.fromkeys(("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA"), ignore)
    patch(torch.cuda.nvtx, _nvtx=SimpleNamespace(**marks))
    patch(torch._subclasses.fake_tensor, init_gpu_context=ignore)
    patch(torch.version, cuda=torch.version.cuda or _CUDA_VERSION)
    patch(torch.backends.cuda, is_built=lambda: True)
    patch(torch.backends.cudnn.m, is_available=lambda: True, version=lambda: _CUDNN_VERSION)
    # Recurrent layers would ask cuDNN to lay out their weights.
    patch(torch.backends.cudnn.m, is_acceptable=lambda tensor: False)


def _hide_real_devices() -> None:
    """torch's C++ counts the devices once. Have it count none, so that it can never start one."""
    if count := getattr(torch._C, "_cuda_getDeviceCount", None):
        name = "CUDA_VISIBLE_DEVICES"
        os.putenv(name, "")
        with warnings.catch_warnings(action="ignore"):
            count()
        if name in os.environ:
            os.putenv(name, os.environ[name])
        else:
            os.unsetenv(name)


def ignore(*args: Any, **kwargs: Any) -> None:
    pass


def _exchange_device(index: int) -> int:
    check_index(index)
    return -1 if index < 0 else 0


def _memory_stats(index: int) -> dict[str, Any]:
    def stat(current: int = 0, peak: int = 0) -> dict[str, int]:
        return {"current": current, "peak": peak, "allocated": peak, "freed": peak - current}

    used = stat(usage.current, usage.peak)
    stats: dict[str, Any] = {
        f"{name}_bytes": {"all": used, "large_pool": used, "small_pool": stat()}
        for name in ("allocated", "reserved", "active", "requested")
    }
    for name in ("allocation", "segment", "active", "inactive_split", "inactive_split_bytes"):
        stats[name] = dict.fromkeys(("all", "large_pool", "small_pool"), stat())
    stats |= dict.fromkeys(("oversize_allocations", "oversize_segments"), stat())
    return stats | {"num_alloc_retries": 0, "num_ooms": 0, "max_split_size": -1}


def _reset_peak(index: int) -> None:
    usage.peak = usage.current
