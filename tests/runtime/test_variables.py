import struct

import numpy as np
import pytest

import kbundle
from tests.double import A100, H100


@pytest.fixture(params=["pruned", "everything", "jit"])
def library(request, folder, double):
    if request.param == "jit":
        return kbundle.jit(folder)
    return kbundle.load(request.getfixturevalue(request.param))


@pytest.fixture
def counting(double):
    """Plays each kernel that has `counter` or `total` as adding one to it."""

    def play(launch):
        address = double.global_address(
            launch, "total" if "tally" in launch.function else "counter"
        )
        double.write(
            address, struct.pack("<i", struct.unpack("<i", double.read(address, 4))[0] + 1)
        )

    double.on_launch = play


def gains(double):
    return [(device, *struct.unpack("<f", data)) for device, data in double.read_global("gain")]


def test_set_global_reaches_modules_loaded_before_after_and_on_other_devices(library, double):
    double.reset([H100, A100])
    library["amplify"](None)
    assert gains(double) == [(0, 1)]
    library.set_global("gain", 3)
    library["amplify"].specialize(OFFSET=1)(None)
    library["amplify"](kbundle.empty(1, device=1))
    assert gains(double) == [(0, 3), (0, 3), (1, 3)]
    assert library.get_global("gain") == struct.pack("<f", 3)


def test_a_value_set_before_any_load_is_a_copy_and_outlives_eviction(library, double):
    table = np.arange(4, dtype="int32")
    library.set_global("table", table)
    assert double.calls["cuInit"] == 0
    table[:] = 9
    library["amplify"](None)
    assert library.clear() == 1
    library["amplify"](None)
    assert library.get_global("table", "int32").tolist() == [0, 1, 2, 3]


def test_set_global_waits_for_the_kernels_that_read_the_old_value(kernels, double):
    kernels["amplify"](None)
    kernels.set_global("gain", 2.0)
    assert double.calls["cuCtxSynchronize"] == 1


def test_a_number_is_converted_to_the_variables_type(kernels):
    for value in (np.int32(3), np.float64(3), 3):
        kernels.set_global("gain", value)
        assert kernels.get_global("gain", "float32").tolist() == [3]
    kernels.set_global("counter", -5)
    assert kernels.get_global("counter", "int32").tolist() == [-5]


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("gian", 1, "has no `__device__` or `__constant__` variable named 'gian'"),
        ("table", np.zeros(3, "int32"), "has 16 bytes and the value has 12"),
        ("table", 1, "not a plain number"),
        ("table", [1, 2, 3, 4], "cannot use a list"),
        ("counter", 1.5, "does not fit a 32-bit integer"),
        ("counter", np.float32(1), "does not fit a 32-bit integer"),
        ("counter", 2**32, "does not fit"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(kernels, name, value, cause):
    with pytest.raises(kbundle.ArgumentError, match=cause):
        kernels.set_global(name, value)


def test_a_misfit_that_jit_finds_at_load_leaks_nothing_and_can_be_put_right(folder, double):
    kernels = kbundle.jit(folder)
    kernels.set_global("table", bytes(3))
    with pytest.raises(kbundle.ArgumentError, match="has 16 bytes and the value has 3"):
        kernels["amplify"](None)
    assert double.loaded == []
    kernels.set_global("table", bytes(16))
    kernels["amplify"](None)
    assert len(double.launches) == 1


@pytest.mark.usefixtures("counting")
def test_kernels_that_share_a_written_variable_share_a_module_that_stays(library, double):
    library["peek"](None)
    library["bump"]()
    assert library.clear() == 0
    library["bump"].specialize(STEP=10)()
    assert library.get_global("counter", "int32").tolist() == [3]
    assert library.stats.loads == 1


@pytest.mark.usefixtures("counting")
def test_get_global_refuses_to_pick_between_written_copies(library):
    library["tally"].specialize(STEP=1)()
    assert library.get_global("total") == struct.pack("<i", 1)
    library["tally"].specialize(STEP=2)()
    with pytest.raises(kbundle.UsageError, match="ambiguous: 2 loaded modules"):
        library.get_global("total")


def test_device_picks_between_the_copies_on_several_gpus(kernels, double):
    double.reset([H100, A100])
    for device in (0, 1):
        kernels["peek"](kbundle.empty(1, "int32", device=device))
    double.write(double.global_address(double.launches[1], "counter"), struct.pack("<i", 8))
    with pytest.raises(kbundle.UsageError, match="Pass device="):
        kernels.get_global("counter")
    assert [kernels.get_global("counter", "int32", device=n)[0] for n in (0, 1)] == [0, 8]


def test_set_global_reaches_the_fallback(pruned, everything, double):
    kernels = kbundle.load(pruned, fallback=(fallback := kbundle.load(everything)))
    kernels.set_global("gain", 4)
    fallback["amplify"](None)
    assert gains(double) == [(0, 4)]
