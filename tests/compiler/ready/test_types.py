import ctypes
import struct

import numpy as np
import pytest

import kbundle
from tests.compiler.ready import made

pytestmark = made.needs_tools
ONCE = {"grid": 1, "block": 1}


@pytest.fixture
def load(project, double):
    def kernel(entry, keys=""):
        table = f'source = "k.cubin"\nentry = "{entry}"\nkeep = true\n{keys}'
        made.write(project, {"k.cubin": made.cubin()}, table).run("ship")
        return kbundle.load(project / "kernels.kbundle")["k"]

    return kernel


def test_without_types_a_call_takes_arrays_addresses_and_sized_scalars(load, double):
    kernel, x = load("plain", 'args = ["x", "a", "n"]\ngrid = "n"'), kbundle.empty(9, "float32")
    kernel(x, np.float32(1.5), np.int64(7), block=1)
    kernel(ctypes.c_void_p(x.address), ctypes.c_float(1.5), ctypes.c_longlong(7), block=1)
    kernel(np.uint64(x.address), struct.pack("f", 1.5), np.uint64(7), block=1)
    expected = [struct.pack("Q", x.address), struct.pack("f", 1.5), struct.pack("q", 7)]
    assert [(one.arguments, one.grid) for one in double.launches] == [(expected, (7, 1, 1))] * 3


@pytest.mark.parametrize(
    ("index", "value", "words"),
    [
        (0, 4096, "bare number 4096.*ctypes.c_void_p"),
        (1, 1.5, r"bare number 1.5.*numpy.float32\(1.5\)"),
        (2, True, "bare number True"),
        (1, np.float64(1.5), "has 8 bytes, but the parameter has 4"),
        (1, None, "NumPy or ctypes value of that size"),
        (0, np.zeros(2, "float32"), "host"),
    ],
)
def test_without_types_nothing_is_guessed(load, double, index, value, words):
    kernel, args = load("plain"), [None, np.float32(1), np.int64(1)]
    kernel(*args, **ONCE)
    args[index] = value
    with pytest.raises(kbundle.ArgumentError, match=words):
        kernel(*args, **ONCE)
    assert len(double.launches) == 1


def test_a_mangled_name_gives_the_types_that_it_spells(load, double):
    kernel, x = load("ops::tile<float, 4u>"), kbundle.empty(9, "float32")
    kernel(x, x, 3, np.int32(1), **ONCE)
    assert [double.launches[0].integer(n) for n in (2, 3)] == [3, 1]
    with pytest.raises(kbundle.ArgumentError, match="takes `const float\\*`"):
        kernel(kbundle.empty(9, "int32"), x, 3, np.int32(1), **ONCE)


def test_a_signature_names_and_types_the_arguments(load, double):
    kernel = load("plain", 'signature = { x = "*fp32:16", a = "float", n = "null" }')
    kernel(x := kbundle.empty(9, "float32"), a=2, **ONCE)
    assert double.launches[0].arguments[1:] == [struct.pack("f", 2), bytes(8)]
    with pytest.raises(kbundle.ArgumentError, match="not aligned to 16"):
        kernel(x.address + 4, 2, **ONCE)


@pytest.mark.parametrize(
    ("signature", "words"),
    [
        ('x = "float*", a = "float"', "2 types are listed, but the kernel has 3"),
        ('x = "float*", a = "double", n = "i64"', "a is `double`, of 8 bytes, but"),
        ('x = "flaot*", a = "float", n = "i64"', "x has the unknown type 'flaot*'"),
        ('x = "void*", a = "fp32:16", n = "i64"', "only a pointer or an integer"),
    ],
)
def test_a_signature_that_does_not_fit_the_code_is_refused(project, signature, words):
    table = f'source = "k.cubin"\nentry = "plain"\nsignature = {{ {signature} }}'
    error = made.write(project, {"k.cubin": made.cubin()}, table).fails("build", status=2)
    assert "kernels.k.signature" in error
    assert words in error


def test_a_signature_may_not_contradict_the_symbol(project):
    types = 'x = "const half*", y = "void*", n = "int", mode = "int"'
    table = f'source = "k.cubin"\nentry = "ops::*"\nsignature = {{ {types} }}'
    made.write(project, {"k.cubin": made.cubin()}, table)
    assert "the kernel's symbol says `const float*`" in project.fails("build", status=2)
    project.edit("kbundle.toml", "half", "float")
    assert project.json("build")["ready"] == 1


def test_a_variable_can_be_set(project, load, double):
    load("plain")
    kernels = kbundle.load(project / "kernels.kbundle")
    kernels.set_global("gain", np.float32(5))
    kernels["k"](None, np.float32(1), np.int64(0), **ONCE)
    assert [copy.data for copy in double.read_global("gain")] == [struct.pack("f", 5)]
