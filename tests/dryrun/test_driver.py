"""The stand-in for libcuda answers as cuda.h says that NVIDIA's does."""

import os
import subprocess
import sys
import textwrap
import uuid

import pytest

from kbundle.dryrun import libraries
from kbundle.model.devices import BUILT_IN

DRIVER = """
from ctypes import *

cuda = CDLL("libcuda.so.1")
"""


def python(program, card="h100", **variables):
    environment = os.environ | libraries.environment(BUILT_IN[card], 3, os.environ) | variables
    command = [sys.executable, "-c", DRIVER + textwrap.dedent(program)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def uuid_of(number):
    return f"GPU-{uuid.UUID(bytes=b'kbundle-dry-run' + bytes([number]))}"


@pytest.mark.parametrize(
    ("listed", "visible"),
    [
        (f"{uuid_of(2)},{uuid_of(0)}", [2, 0]),
        (f"{uuid_of(1)},{uuid_of(3)},{uuid_of(0)}", [1]),
        (uuid_of(1)[:12], []),
        (f"{uuid_of(1)},{uuid_of(1)}", []),
        ("2, 0,-1,1", [2, 0]),
        ("1gpu,2", [1, 2]),
        ("0,1,0", []),
        ("3", []),
        ("", []),
    ],
)
def test_visible_devices_are_named_by_number_or_by_uuid(listed, visible):
    program = """
        count, uuid = c_int(), create_string_buffer(16)
        cuda.cuInit(0), cuda.cuDeviceGetCount(byref(count))
        print([cuda.cuDeviceGetUuid_v2(uuid, n) or uuid.raw[-1] for n in range(count.value)])
    """
    assert python(program, CUDA_VISIBLE_DEVICES=listed) == f"{visible}\n"


def test_an_entry_point_is_found_only_if_that_version_of_cuda_has_it():
    python("""
        def look_up(name, version):
            address, status, flags = c_void_p(1), c_int(-1), c_uint64()
            result = cuda.cuGetProcAddress_v2(name, byref(address), version, flags, byref(status))
            return result, address.value, status.value

        assert look_up(b"cuMemAlloc", 12000) == (0, cast(cuda.cuMemAlloc_v2, c_void_p).value, 0)
        assert look_up(b"cuNoSuchThing", 12000) == look_up(b"malloc", 12000) == (0, None, 1)
        assert look_up(b"cuLaunchKernelEx", 11030) == (0, None, 2)
        assert look_up(b"cuMemAlloc", 99000)[:2] == (1, None)
        # Another header declares this one, so it is there, and refuses when it is called.
        assert CFUNCTYPE(c_int)(look_up(b"cuProfilerStart", 12000)[1])() == 801
    """)


def test_the_attributes_of_an_unknown_pointer_are_null():
    python("""
        # Context, memory type, device pointer, host pointer, ordinal, range start and range size.
        names = (c_int * 7)(1, 2, 3, 4, 9, 11, 12)
        types = [c_uint64, c_uint, c_uint64, c_uint64, c_uint, c_uint64, c_uint64]

        def attributes(address):
            values = [kind(99) for kind in types]
            places = (c_void_p * 7)(*map(addressof, values))
            assert cuda.cuPointerGetAttributes(7, names, places, c_uint64(address)) == 0
            return [value.value for value in values]

        start = addressof(memory := create_string_buffer(64))
        assert attributes(start) == [0] * 7
        assert cuda.cuPointerGetAttribute(byref(c_uint()), 2, c_uint64(start)) == 1
        CDLL("libkbundle-dry.so").dry_pin(memory, c_size_t(64), 0)
        assert attributes(start + 8)[1:] == [1, start + 8, start + 8, 0, start, 64]
    """)


@pytest.mark.parametrize(
    ("card", "answers"),
    [("h100", "1 1 1"), ("a100", "1 1 0"), ("h100-pcie", "1 0 0"), ("rtx4090", "0 0 0")],
)
def test_peer_access_atomics_and_multicast_follow_the_card(card, answers):
    program = """
        from cuda.bindings import driver as cu

        cu.cuInit(0)
        atomics = cu.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
        attribute = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED
        team = cu.CUmulticastObjectProp()
        team.numDevices, team.size = 2, 2 << 20
        has_multicast = cu.cuDeviceGetAttribute(attribute, 0)[1]
        assert cu.cuMulticastCreate(team)[0] == (0 if has_multicast else 801)
        can_access = cu.cuDeviceCanAccessPeer(0, 1)[1]
        print(can_access, cu.cuDeviceGetP2PAttribute(atomics, 0, 1)[1], has_multicast)
    """
    assert python(program, card) == f"{answers}\n"


def test_a_shareable_handle_is_a_file_descriptor_and_never_a_fabrics():
    python("""
        import os
        from cuda.bindings import driver as cu

        cu.cuInit(0)
        types, wanted = cu.CUmemAllocationHandleType, cu.CUmemAllocationProp()
        posix = types.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        wanted.location.type, wanted.location.id = cu.CUmemLocationType(1), 2
        private = cu.cuMemCreate(2 << 20, wanted, 0)[1]
        assert cu.cuMemExportToShareableHandle(private, posix, 0)[0] == 1
        wanted.requestedHandleTypes = types.CU_MEM_HANDLE_TYPE_FABRIC
        assert cu.cuMemCreate(2 << 20, wanted, 0)[0] == 801
        wanted.requestedHandleTypes = posix
        handle = cu.cuMemCreate(2 << 20, wanted, 0)[1]
        file = cu.cuMemExportToShareableHandle(handle, posix, 0)[1]
        assert [cu.cuMemRelease(handle)[0], cu.cuMemRelease(handle)[0]] == [0, 1]
        imported = cu.cuMemImportFromShareableHandle(os.dup(file), posix)[1]
        assert cu.cuMemGetAllocationPropertiesFromHandle(imported)[1].location.id == 2
        other = os.open(os.devnull, os.O_RDONLY)
        assert cu.cuMemImportFromShareableHandle(other, posix)[0] == 1
    """)


def test_no_small_allocation_lies_where_an_integer_beside_stale_padding_would_point():
    python("""
        from kbundle.dryrun.libraries import core

        core.set_hooks(write=lambda address: None)
        context, address, size, starts = c_void_p(), c_uint64(), 2 << 20, []
        cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(byref(context), 0)
        cuda.cuCtxSetCurrent(context)
        for _ in range(5000):
            assert cuda.cuMemAlloc_v2(byref(address), c_size_t(size)) == 0
            starts.append(address.value)
        assert len({start >> 32 for start in starts}) > 2
        assert all(1 << 20 < start % 2**32 < 2**32 - size for start in starts)
    """)
