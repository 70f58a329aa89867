"""Two ranks share memory, by CUDA IPC and as torch's symmetric memory."""

import ctypes
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric
import triton
import triton.language as tl
from cuda.bindings import driver, runtime

from kbundle import DryRunError
from kbundle.dryrun import errors


@triton.jit
def signal(flag):
    tl.store(flag, 1)


def is_made_up(tensor):
    """The replay is not told of this read, so that it fails only for other refusals."""
    listeners, errors.listeners[:] = errors.listeners[:], []
    try:
        tensor.tolist()
    except DryRunError:
        return True
    finally:
        errors.listeners[:] = listeners
    return False


def from_peer(value):
    dist.all_gather_object(both := [None, None], value)
    return both[1 - dist.get_rank()]


def ipc_memory():
    own = torch.ones(4, device="cuda")
    assert not is_made_up(own)
    handle = runtime.cudaIpcGetMemHandle(own.data_ptr())[1]
    assert is_made_up(own)
    assert is_made_up(own.fill_(2))
    signal[(1,)](own)
    assert is_made_up(own[0])
    assert not is_made_up(torch.ones(1 << 18, dtype=torch.int64, device="cuda"))
    assert runtime.cudaIpcOpenMemHandle(handle, 1)[0]

    free = torch.cuda.mem_get_info()[0]
    ctypes.memmove(handle.getPtr(), from_peer(ctypes.string_at(handle.getPtr(), 64)), 64)
    status, address = runtime.cudaIpcOpenMemHandle(handle, 1)
    assert (status, address) == (0, runtime.cudaIpcOpenMemHandle(handle, 1)[1])
    assert driver.cuMemGetAddressRange(address + 8)[2] == 2 << 20
    assert torch.cuda.mem_get_info()[0] == free
    assert [runtime.cudaIpcCloseMemHandle(address)[0] for _ in range(3)] == [0, 0, 1]
    assert driver.cuMemRetainAllocationHandle(own.data_ptr())[0]


def ipc_event(rank):
    handle = from_peer(torch.cuda.Event(interprocess=True).ipc_handle())
    torch.cuda.Event.from_ipc_handle(rank, handle).wait()
    assert runtime.cudaIpcGetEventHandle(runtime.cudaEventCreate()[1])[0]


def symmetric_memory(rank):
    own = symmetric.empty(64, dtype=torch.bfloat16, device=f"cuda:{rank}")
    group = dist.group.WORLD.group_name
    handle = symmetric.rendezvous(own, group)
    assert handle.multicast_ptr
    assert not driver.cuMemRetainAllocationHandle(own.data_ptr())[0]
    assert is_made_up(own.fill_(1))
    assert is_made_up(handle.get_buffer(1 - rank, [64], own.dtype).fill_(1))
    signal[(1,)](flag := handle.get_signal_pad(1 - rank, [1], torch.int32))
    assert is_made_up(flag)
    handle.barrier()
    torch.ops.symm_mem.multimem_all_reduce_(own, "sum", group)
    out = torch.zeros_like(own)
    assert is_made_up(torch.ops.symm_mem.one_shot_all_reduce_out(own, "sum", group, out))


def renamed_runtime(rank):
    real = next(Path(torch.__file__).parents[1].glob("nvidia/*/lib/libcudart.so.*"))
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, real.name.replace(".so", "-0123abcd.so"))
        copy.write_bytes(real.read_bytes())
        for path in (real, copy):
            device = ctypes.c_int(-1)
            assert (ctypes.CDLL(path).cudaGetDevice(ctypes.byref(device)), device.value) == (
                0,
                rank,
            )


def main(rank, store):
    torch.cuda.set_device(rank)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    ipc_memory()
    ipc_event(rank)
    symmetric_memory(rank)
    renamed_runtime(rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(main, (f"{folder}/store",), 2, start_method="fork")
