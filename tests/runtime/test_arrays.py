import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

import kbundle

VIEWS = [
    lambda a: a[1],
    lambda a: a[-1, 1:],
    lambda a: a[..., ::2],
    lambda a: a[::-1, :, 3],
    lambda a: a[1, 2, 3, ...],
    lambda a: a.T,
    lambda a: a.reshape(-1, 4)[2:5],
]


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", ml_dtypes.bfloat16, "complex64"])
def test_data_comes_back_as_it_went(double, dtype):
    data = np.arange(6).reshape(2, 3).astype(dtype)
    back = kbundle.to_device(data).to_numpy()
    assert (back.dtype, back.tolist()) == (data.dtype, data.tolist())


@pytest.mark.parametrize(
    "data",
    [np.arange(6).reshape(2, 3).T, np.arange(3, dtype=">i4"), np.zeros((0, 3)), np.float32(2)],
)
def test_to_device_makes_a_contiguous_native_copy(double, data):
    array = kbundle.to_device(data)
    assert array.contiguous
    assert (array.shape, array.to_numpy().tolist()) == (data.shape, data.tolist())


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_reads_back_what_numpys_holds(double, view):
    data = np.arange(24, dtype="int16").reshape(2, 3, 4)
    assert view(kbundle.to_device(data)).to_numpy().tolist() == view(data).tolist()


@pytest.mark.parametrize("view", VIEWS)
def test_a_placeholders_address_is_an_aligned_base_plus_its_views_offset(view):
    data, placeholder = np.zeros((2, 3, 4), "int16"), kbundle.meta((2, 3, 4), "int16")
    ours, theirs = view(placeholder), view(data)
    assert placeholder.address % 256 == 0
    assert ours.address - placeholder.address == theirs.ctypes.data - data.ctypes.data
    assert (ours.shape, tuple(2 * step for step in ours.strides)) == (theirs.shape, theirs.strides)
    assert ours.contiguous == theirs.flags.c_contiguous


def test_memory_is_freed_with_its_last_view(double):
    view = kbundle.empty((4, 4))[1]
    assert double.allocated == 64
    del view
    assert double.allocated == 0


def test_running_out_of_memory_names_the_size_and_the_gpu(double):
    with pytest.raises(kbundle.DriverError, match=r"400,000,000,000 bytes on NVIDIA.*OUT_OF_MEM"):
        kbundle.empty(10**11)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: kbundle.meta(4, "flaot32"), "Did you mean 'float32'"),
        (lambda: kbundle.meta((4, -1)), "shape: expected a whole number"),
        (lambda: kbundle.meta(4.0), "shape: expected a whole number"),
        (lambda: kbundle.meta((4, 4), strides=[1]), "one stride for each"),
        (lambda: kbundle.meta(4, alignment=24), "not a power of two"),
        (lambda: kbundle.meta((4, 4)).T.reshape(16), "needs a contiguous array"),
        (lambda: kbundle.meta(4)[[0, 1]], "takes integers and slices"),
        (lambda: kbundle.to_device(["text"]), "not a type that a kernel can read"),
    ],
)
def test_a_malformed_array_is_refused(make, cause):
    with pytest.raises(kbundle.ArgumentError, match=cause):
        make()


@pytest.mark.parametrize("view", [*VIEWS, lambda a: a[:0]])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))])
def test_a_deep_copy_has_memory_of_its_own(double, duplicate, view):
    data = np.arange(24, dtype="int16").reshape(2, 3, 4)
    original = view(kbundle.to_device(data))
    address, twin = original.address, duplicate(original)
    del original
    assert twin.address != address
    assert twin.to_numpy().tolist() == view(data).tolist()


def test_a_shallow_copy_is_a_view(double):
    original = kbundle.empty(4)
    address, view = original.address, copy.copy(original)
    del original
    assert (view.address, double.allocated) == (address, 16)


def test_a_copy_of_a_placeholder_keeps_its_layout():
    twin = copy.deepcopy(kbundle.meta((2, 3), "int8", strides=(1, 2), alignment=4))
    assert (twin.device, twin.dtype, twin.strides, twin.address % 8) == (None, "int8", (1, 2), 4)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_what_stands_for_loaded_code_refuses_to_be_copied(kernels, duplicate):
    launch = kernels["scale"].prepare(kbundle.empty(64), 1.0, 64)
    for thing in (kernels, kernels["scale"], launch, kbundle.graph([launch])):
        with pytest.raises(
            kbundle.ArgumentError, match=f"{type(thing).__name__} cannot be pickled"
        ):
            duplicate(thing)


def test_a_prepared_launch_cannot_share_its_buffer_with_a_shallow_copy(kernels):
    scale = copy.copy(copy.copy(kernels)["scale"])
    launch = scale.prepare(kbundle.empty(64), 1.0, 64)
    with pytest.raises(kbundle.ArgumentError, match="cannot be pickled or copied"):
        copy.copy(launch)
