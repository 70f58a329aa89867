import ctypes
import enum
import gc
import struct

import ml_dtypes
import numpy as np
import pytest
from cuda.bindings import driver as cu

import kbundle
from kbundle.runtime.launch.launcher import BoundLaunch
from tests.runtime.probes import Interface, compiled, new_stream, ok

SCALARS = {"flag": True, "i8": -128, "u16": 65535, "i32": -(2**31), "u32": 2**32 - 1}
SCALARS |= {"i64": -(2**63), "f32": 0.1, "f64": 0.1, "f16": 0.1, "bf16": 0.1}


class Box(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int), ("weight", ctypes.c_double))


class Exporter:
    """An array known only by DLPack. NumPy writes the capsule, over the double's memory."""

    def __init__(self, array, view=lambda whole: whole, device=(2, 0)):
        memory = (ctypes.c_char * (array.size * array.itemsize)).from_address(array.address)
        self.array, self.device, self.streams = array, device, []
        self.view = view(np.frombuffer(memory, array.dtype).reshape(array.shape))

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, *, stream):
        self.streams.append(stream)
        return self.view.__dlpack__()


def scalars(kernels, **changes):
    kernels["scalars"](*(SCALARS | changes).values())


def test_a_launch_has_the_bundles_cubin_the_recipes_geometry_and_the_calls_bytes(
    kernels, pruned, double
):
    x, y = kbundle.empty(1000), kbundle.empty(1000)
    kernels["scale"](x, 2.5, 1000)
    kernels["scale"](y, -1.0, 1000)
    for launch, array, factor in zip(double.launches, [x, y], [2.5, -1], strict=True):
        assert (launch.cubin, launch.function) == compiled(pruned, "scale", T="float", THREADS=256)
        assert (launch.grid, launch.block, launch.shared) == ((4, 1, 1), (256, 1, 1), 0)
        assert b"".join(launch.arguments) == struct.pack("<Qfi", array.address, factor, 1000)
    assert len(double.loaded) == 1


def test_each_scalar_type_arrives_as_its_own_bytes(kernels, double):
    scalars(kernels)
    scalars(kernels)
    types = ["?", "i1", "u2", "i4", "u4", "i8", "f4", "f8", "f2", ml_dtypes.bfloat16]
    expected = [np.array(*pair).tobytes() for pair in zip(SCALARS.values(), types, strict=True)]
    assert [launch.arguments for launch in double.launches] == [expected] * 2


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("f32", 1, struct.pack("<f", 1)),
        ("f32", np.float64(0.5), struct.pack("<f", 0.5)),
        ("f32", np.int64(3), struct.pack("<f", 3)),
        ("f32", ml_dtypes.bfloat16(1.5), struct.pack("<f", 1.5)),
        ("f32", -np.inf, struct.pack("<f", -np.inf)),
        ("f16", np.float16(1.5), b"\x00\x3e"),
        ("bf16", ml_dtypes.bfloat16(-2), b"\x00\xc0"),
        ("bf16", 1 + 2**-8, b"\x80\x3f"),
        ("bf16", 1 + 2**-8 + 2**-40, b"\x81\x3f"),
        ("bf16", -0.0, b"\x00\x80"),
        ("i32", np.uint8(7), struct.pack("<i", 7)),
        ("i32", np.True_, struct.pack("<i", 1)),
        ("i32", enum.IntEnum("Mode", "A B").B, struct.pack("<i", 2)),
        ("flag", 0, b"\0"),
        ("flag", np.True_, b"\1"),
    ],
)
def test_a_scalar_is_converted_to_the_parameters_type(kernels, double, name, value, expected):
    scalars(kernels, **{name: value})
    scalars(kernels, **{name: value})
    index = list(SCALARS).index(name)
    assert [launch.arguments[index] for launch in double.launches] == [expected] * 2


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("i8", 128, "does not fit"),
        ("i32", 2**31, "does not fit `int`"),
        ("i32", np.int64(2**31), "does not fit"),
        ("u32", -1, "does not fit"),
        ("i64", 2**63, "does not fit"),
        ("flag", 2, "does not fit"),
        ("f16", 1e5, "does not fit"),
        ("bf16", 1e39, "does not fit"),
        ("f32", 1e39, "does not fit"),
        ("i32", 1.0, "Pass an integer"),
        ("i32", np.float32(1), "Pass an integer"),
        ("f32", "1", "Pass a number"),
        ("f32", None, "Pass a number"),
        ("f32", 1j, "Pass a number"),
        ("f32", np.ones(1), "Pass a number"),
    ],
)
def test_a_bad_scalar_is_refused_by_name_even_after_a_good_call(
    kernels, double, name, value, cause
):
    for launched in (0, 1):
        with pytest.raises(kbundle.ArgumentError, match=f"scalars: argument '{name}' .*{cause}"):
            scalars(kernels, **{name: value})
        assert len(double.launches) == launched
        scalars(kernels)
    assert double.launches[0] == double.launches[1]


def test_a_pointer_takes_an_array_an_address_or_none(kernels, double):
    x = kbundle.empty(8)
    forms = [x, x.address, np.uint64(x.address), cu.CUdeviceptr(x.address), Interface(x)]
    for form in [*forms, Exporter(x), None] * 2:
        kernels["pointers"](form, form, form)
    seen = [{launch.integer(i) for i in range(3)} for launch in double.launches]
    assert seen == ([{x.address}] * 6 + [{0}]) * 2


def test_an_address_never_chooses_a_candidate_by_its_type(everything, double):
    scale, x = kbundle.load(everything)["scale"], kbundle.empty(8)
    with pytest.raises(kbundle.ArgumentError, match=r"'x' is an address.*`specialize`"):
        scale(x.address, 2, 8)
    scale.specialize(T="float")(x.address, 2, 8)
    assert [launch.integer(0) for launch in double.launches] == [x.address]


def test_an_extension_type_that_names_no_module_is_still_an_array(kernels, double):
    x = kbundle.empty(8)
    anonymous = type("Tensor", (Interface,), {"__module__": "builtins"})(x)
    for _ in range(2):
        kernels["pointers"](anonymous, None, None)
    assert [launch.integer(0) for launch in double.launches] == [x.address] * 2


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: kbundle.empty(8, "int32"), "holds int32, but the kernel takes `const float.`"),
        (lambda: Interface(kbundle.empty(8, "float16")), "holds float16"),
        (lambda: Exporter(kbundle.empty(8, "float64")), "holds float64"),
        (lambda: kbundle.empty(8)[::2], "is a strided view.*`strided`"),
        (lambda: Interface(kbundle.empty((4, 2)).T), "is a strided view"),
        (lambda: Exporter(kbundle.empty((4, 2)), np.transpose), "is a strided view"),
        (lambda: Interface(kbundle.empty(2), strides=(6,)), "not whole elements"),
        (lambda: Interface(kbundle.empty(2), typestr=">f4"), "big-endian"),
        (lambda: np.zeros(8, "float32"), "host memory"),
        (lambda: Exporter(kbundle.empty(8), device=(1, 0)), "host memory"),
        (lambda: Exporter(kbundle.empty(8), lambda a: a.view(">f4")), "cannot be exported"),
        (lambda: kbundle.meta(8), "is a placeholder"),
        (lambda: [1.0], "Pass a device array"),
        (lambda: 1.0, "Pass a device array"),
        (lambda: True, "Pass a device array"),
        (lambda: -1, "does not fit"),
    ],
)
def test_a_bad_pointer_is_refused_by_name_even_after_good_calls(kernels, double, make, cause):
    x = kbundle.empty(8)
    for good in (x, Interface(x), Exporter(x), x.address):
        kernels["pointers"](good, None, None)
    with pytest.raises(kbundle.ArgumentError, match=f"pointers: argument 'x' .*{cause}"):
        kernels["pointers"](make(), None, None)
    assert len(double.launches) == 4


def test_a_void_pointer_takes_any_type_and_a_strided_one_any_view(kernels, double):
    raw, whole = kbundle.empty(8, "int16"), kbundle.empty((4, 4))
    kernels["pointers"](None, raw, whole[1:, 2])
    kernels["pointers"](None, raw, Exporter(whole, lambda a: a[1:, 2]))
    for launch in double.launches:
        assert (launch.integer(1), launch.integer(2)) == (raw.address, whole.address + 24)


def test_half_and_bfloat16_arrays_are_told_apart(kernels, double):
    f16, bf16 = kbundle.empty(8, "float16"), kbundle.empty(8, ml_dtypes.bfloat16)
    kernels["halves"](f16, bf16)
    with pytest.raises(kbundle.ArgumentError, match="'f16' holds bfloat16"):
        kernels["halves"](bf16, f16)
    assert double.launches[0].integer(1) == bf16.address


def test_an_array_interface_that_raises_gives_way_to_dlpack(kernels, double):
    class LikeJax(Exporter):
        @property
        def __cuda_array_interface__(self):
            raise RuntimeError("not supported for this type")

    x = LikeJax(kbundle.empty(8))
    kernels["pointers"](x, None, None)
    assert double.launches[0].integer(0) == x.array.address


def test_a_struct_goes_by_value_from_ctypes_numpy_or_bytes(kernels, double):
    record = np.zeros(1, np.dtype([("count", "i4"), ("weight", "f8")], align=True))
    record["count"], record["weight"] = 3, 0.5
    expected = struct.pack("<i4xd", 3, 0.5)
    for form in [Box(3, 0.5), record, record[0], expected] * 2:
        kernels["boxed"](9, form)
    assert [launch.arguments for launch in double.launches] == [[b"\x09", expected]] * 8


def test_a_struct_that_changed_is_read_again(kernels, double):
    box = Box(1, 0)
    kernels["boxed"](0, box)
    box.count = 2
    kernels["boxed"](0, box)
    assert [launch.arguments[1][0] for launch in double.launches] == [1, 2]


@pytest.mark.parametrize(
    ("value", "cause"),
    [(bytes(12), "has 12 bytes, but `Box` has 16"), (3, "Pass a ctypes"), (None, "by value")],
)
def test_a_struct_of_the_wrong_size_or_kind_is_refused(kernels, value, cause):
    kernels["boxed"](0, bytes(16))
    with pytest.raises(kbundle.ArgumentError, match=f"'box' .*{cause}"):
        kernels["boxed"](0, value)


def test_a_tensor_map_arrives_whole(kernels, double):
    x = kbundle.empty(64)
    kind, one = cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32, [cu.cuuint32_t(1)]
    modes = ["Interleave", "Swizzle", "L2promotion", "FloatOOBfill"]
    plain = [getattr(cu, f"CUtensorMap{mode}")(0) for mode in modes]
    extents = [cu.cuuint64_t(64)], [cu.cuuint64_t(256)], [cu.cuuint32_t(16)], one
    tensor_map = ok(cu.cuTensorMapEncodeTiled(kind, 1, x.address, *extents, *plain))
    kernels["mapped"](5, tensor_map)
    (launch,) = double.launches
    assert launch.arguments == [b"\5\0\0\0", ctypes.string_at(tensor_map.getPtr(), 128)]
    assert x.address.to_bytes(8, "little") in launch.arguments[1]


def test_the_wrong_count_is_refused_with_the_names_or_else_the_types(kernels):
    with pytest.raises(kbundle.ArgumentError, match=r"takes 3 arguments \(x, factor, n\).*got 1"):
        kernels["scale"](kbundle.empty(8))
    with pytest.raises(kbundle.ArgumentError, match=r"takes 1 arguments \(int\), but got 2"):
        kernels["bare"](1, 2, grid=1, block=1)


def test_an_expression_that_cannot_read_an_argument_names_both(kernels):
    with pytest.raises(kbundle.ArgumentError, match=r"kernels.row.where\[0\].*x.shape"):
        kernels["row"](kbundle.empty(8).address)


def test_a_remembered_call_keeps_no_array_alive(kernels, double):
    kernels["scale"](kbundle.empty(8), 1.0, 8)
    kernels["scale"](Interface(kbundle.empty(8)), 1.0, 8)
    assert (len(double.launches), double.allocated) == (2, 0)


def test_a_stream_is_a_handle_or_any_librarys_object(kernels, double):
    handle = new_stream()
    protocol = type("Stream", (), {"__cuda_stream__": lambda self: (0, handle)})()
    like_torch = type("Stream", (), {"cuda_stream": handle})()
    like_cupy = type("Stream", (), {"ptr": handle})()
    forms = [handle, np.uint64(handle), cu.CUstream(handle), protocol, like_torch, like_cupy]
    for stream in [None, *forms, 2, None]:
        kernels["dependent"](1, stream=stream)
    assert [launch.stream for launch in double.launches] == [0, *[handle] * 6, 2, 0]


def test_a_stream_for_each_request_does_not_grow_the_process(kernels, double):
    streams = [new_stream() for _ in range(600)]
    before = sum(type(item) is BoundLaunch for item in gc.get_objects())
    for stream in streams:
        kernels["dependent"](1, stream=stream)
    assert [launch.stream for launch in double.launches] == streams
    gc.collect()
    assert sum(type(item) is BoundLaunch for item in gc.get_objects()) - before < 300


@pytest.mark.parametrize("stream", ["default", -1, 1.0, True])
def test_what_is_not_a_stream_is_refused(kernels, double, stream):
    kernels["dependent"](1, stream=1)
    with pytest.raises(kbundle.ArgumentError, match="is not a stream"):
        kernels["dependent"](1, stream=stream)
    assert len(double.launches) == 1


def test_an_array_that_names_its_stream_is_launched_there_or_waited_for(kernels, double):
    producer, other = new_stream(), new_stream()
    x = Interface(kbundle.empty(8), stream=producer)
    kernels["pointers"](x, None, None)
    assert double.waits == []
    kernels["pointers"](x, None, None, stream=other)
    assert double.waits == [(other, producer)]
    kernels["pointers"](Interface(x.array, stream=None), None, None, stream=other)
    assert len(double.waits) == 1
    assert [launch.stream for launch in double.launches] == [producer, other, other]


def test_a_dlpack_producer_is_told_the_stream(kernels):
    x, stream = Exporter(kbundle.empty(8)), new_stream()
    kernels["pointers"](x, None, None)
    assert set(x.streams) == {1}
    kernels["pointers"](x, None, None, stream=stream)
    assert x.streams[-1] == stream


def test_arguments_go_by_keyword_under_the_names_in_args(kernels, double):
    scale, x = kernels["scale"], kbundle.empty(8)
    assert (scale.args, kernels["bare"].args) == (("x", "factor", "n"), ())
    for _ in range(2):
        scale(x, 2.0, 8)
        scale(x, n=8, factor=2.0)
        scale(n=8, x=x, factor=2.0, stream=0)
    scale.prepare(x, 2.0, n=8)()
    scale.warm(x=x, factor=2.0, n=8)
    assert len(double.launches) == 7
    assert len({(launch.function, *launch.arguments) for launch in double.launches}) == 1
    assert scale.resolve(x, 2.0, n=1000) == scale.resolve(x, 2.0, 1000) != scale.resolve(x, 2.0, 8)

    @scale.operation
    def operation(kernel, array, factor, count, *, label):
        return count, label

    assert operation(x, n=8, label="a", factor=2.0) == (8, "a")


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"facter": 1.0, "n": 8}, "no argument 'facter'. Did you mean 'factor'"),
        ({"x": None, "n": 8}, "'x' is given twice"),
        ({"n": 8}, "the call lacks 'factor'"),
    ],
)
def test_a_wrong_keyword_is_named(kernels, named, message):
    with pytest.raises(kbundle.ArgumentError, match=message):
        kernels["scale"](None, **named)


def test_an_operation_names_the_argument_that_a_misspelt_keyword_leaves_out(kernels):
    operation = kernels["scale"].operation(lambda *args, **keywords: None)
    with pytest.raises(kbundle.ArgumentError, match="the call lacks 'n'"):
        operation(kbundle.empty(8), 1.0, m=8)


def test_an_argument_named_like_a_launch_keyword_must_go_by_position(project):
    recipe = """
        targets = ["sm_90"]
        [kernels.odd]
        source = "odd.cu"
        entry = "odd"
        args = ["self", "grid"]
        grid = ["grid"]
        block = [1]
    """
    source = 'extern "C" __global__ void odd(int, int) {}'
    odd = kbundle.jit(project.write({"kbundle.toml": recipe, "odd.cu": source}).folder)["odd"]
    with kbundle.dry_run("h100"):
        odd(1, 2)
        for method in (odd, odd.warm, odd.resolve, odd.prepare):
            for args, named in [((1,), {}), ((), {"self": 1})]:
                with pytest.raises(kbundle.ArgumentError, match="Pass 'grid' by position"):
                    method(*args, **named, grid=2)
