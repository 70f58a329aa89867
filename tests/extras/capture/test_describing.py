import collections
import importlib
import json
import runpy
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.runtime.jit import JITCallable

from kbundle.jits.triton.describing import Uncapturable, describe, encode, kernel_name
from kbundle.jits.triton.namespaces import language_digest
from kbundle.jits.triton.rebuilding import Rebuilder
from kbundle.model.specializations import Constant, Group, Passed
from tests.extras.capture.calls import call, load

X = torch.zeros(64)
CONFIG = """
    WIDTH = 16
    UNREAD = 1
    @triton.jit
    def far(v):
        return v + 10
"""
MAIN = """
    SCALE = tl.constexpr(2.0)
    DEFAULT = 7
    TABLE = {"a": [1, 2]}
    UNUSED = tl.constexpr(1)
    exp = tl.exp

    @triton.constexpr_function
    def looked_up():
        return TABLE["a"][0]

    @triton.jit(noinline=False)
    def helper(v, by=DEFAULT):
        return exp(v) * by * SCALE

    def make(shift):
        @triton.jit(debug=False)
        def kernel(x, n):
            '''Not UNUSED.'''
            v = tl.load(x + tl.arange(0, package.config.WIDTH), other=None)  # Nor UNUSED.
            tl.store(x, tl.sum(package.config.far(helper(v))) + shift + looked_up())
        return kernel

    kernel = make(tl.constexpr(5))
"""


def sample(folder, old="", new="", name=None):
    assert old in CONFIG + MAIN
    package = load(folder / "package.py", "")
    package.config = load(folder / "config.py", CONFIG.replace(old, new, 1) if old else CONFIG)
    text = MAIN.replace(old, new, 1) if old else MAIN
    return load(folder / "train.py", text, name, package=package)


def digest_of(main):
    return describe(*call(main.kernel, X, 3)).specialization.definitions.digest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("    def make", "\n\n\n    def make"),
        ("UNREAD = 1", "UNREAD = 2"),
        ("UNUSED = tl.constexpr(1)", "UNUSED = tl.constexpr(2)"),
        ("UNUSED = tl.constexpr(1)", "import torch; x = v = other = torch.zeros(1)"),
        ("UNUSED = tl.constexpr(1)", "n = v = tl.constexpr(1)"),
        ("debug=False", "debug=False, do_not_specialize=['n']"),
    ],
)
def test_what_shapes_no_code_leaves_the_digest_alone(tmp_path, old, new):
    assert digest_of(sample(tmp_path / "a")) == digest_of(sample(tmp_path / "b", old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+ shift", "- shift"),
        ("* by", "/ by"),
        ("constexpr(2.0)", "constexpr(2)"),
        ("constexpr(5)", "constexpr(6)"),
        ("DEFAULT = 7", "DEFAULT = 8"),
        ("[1, 2]", "[3, 2]"),
        ("exp = tl.exp", "exp = tl.exp2"),
        ("noinline=False", "noinline=True"),
        ("debug=False", "debug=True"),
        ("WIDTH = 16", "WIDTH = 32"),
        ("v + 10", "v + 11"),
    ],
)
def test_each_edit_changes_the_digest(tmp_path, old, new):
    assert digest_of(sample(tmp_path / "a")) != digest_of(sample(tmp_path / "b", old, new))


@pytest.mark.parametrize(
    "change",
    [
        lambda main, patch: patch(main, "SCALE", tl.constexpr(3.0)),
        lambda main, patch: patch(main.SCALE, "value", 3.0),
        lambda main, patch: patch(main.package.config, "WIDTH", 32),
        lambda main, patch: patch(main.kernel.fn.__closure__[0], "cell_contents", tl.constexpr(1)),
        lambda main, patch: patch(tl, "sum", main.helper),
        lambda main, patch: main.TABLE["a"].append(3),
        lambda main, patch: main.TABLE.update(b=1),
        lambda main, patch: main.helper._unsafe_update_src(main.helper.src.replace("*", "+")),
    ],
)
def test_a_change_in_the_running_process_is_noticed(tmp_path, monkeypatch, change):
    main = sample(tmp_path)
    before = digest_of(main)
    change(main, monkeypatch.setattr)
    assert digest_of(main) != before


def test_a_second_call_reuses_the_source_and_no_call_hashes(tmp_path, monkeypatch):
    main = sample(tmp_path)
    first, second = call(main.kernel, X, 3), call(main.kernel, X.half(), 16)
    monkeypatch.delattr(JITCallable, "cache_key")
    one, other = (describe(*arguments).specialization for arguments in (first, second))
    assert one.definitions is other.definitions


@pytest.mark.parametrize("name", ["__main__", "__mp_main__"])
def test_a_script_is_the_same_run_or_imported(tmp_path, name):
    run = sample(tmp_path, name=name)
    run.__spec__ = None
    assert kernel_name(run.kernel) == "train.make.kernel"
    assert digest_of(run) == digest_of(sample(tmp_path))


def test_a_module_that_is_run_has_its_full_name(tmp_path, monkeypatch):
    load(tmp_path / "tools" / "bench.py", "@triton.jit\ndef kernel(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    scope = runpy.run_module("tools.bench", run_name="__main__")
    del sys.modules["tools"]
    assert kernel_name(scope["kernel"]) == "tools.bench.kernel"


def test_watched_globals_have_tritons_form(tmp_path):
    main = sample(tmp_path)
    watched = describe(*call(main.kernel, X, 3)).watched
    assert watched == {("SCALE", id(vars(main))): (main.SCALE, vars(main))}


@pytest.mark.parametrize(
    "body",
    [
        "N = N + 1",
        "if x: N = 1\n    x += N",
        "for i in range(2): N = 1\n    x += N",
        "y: N = 1",
        "tl.static_print(f'{N}')",
        "x = '#' + \"'\" + N",
        "tl.store(x, N == 1)",
        "if False: x = (1.+N)",
    ],
)
def test_a_global_is_found_however_it_is_read(tmp_path, body):
    main = load(tmp_path / "a.py", f"N = tl.constexpr(1)\n@triton.jit\ndef k(x):\n    {body}\n")
    assert (
        "N"
        in describe(*call(main.k, X)).specialization.definitions.payload["defined"]["a.k"]["scope"]
    )


def test_a_function_constant_is_named_in_the_call_and_defined_in_the_source(tmp_path):
    text = "@triton.jit\ndef f(): return {}\n@triton.jit\ndef k(F: tl.constexpr): F()\n"
    modules = [load(tmp_path / str(n) / "a.py", text.format(n)) for n in (1, 2)]
    one, two = (describe(*call(main.k, main.f)) for main in modules)
    assert one.specialization.key == two.specialization.key
    assert one.specialization.definitions.digest != two.specialization.definitions.digest
    assert one.specialization.definitions.places["a.f"] == (modules[0].__file__, 4)


@pytest.fixture
def plain(tmp_path):
    return load(tmp_path / "a.py", "@triton.jit\ndef k(x, y, N: tl.constexpr = 1): pass").k


def test_arguments_say_what_the_code_assumes(plain):
    pair = collections.namedtuple("Pair", "a b")((1, 32, 5), None)
    numbers = Group((Passed("i32", is_one=True), Passed("i32", 16), Passed("i32")))
    assert describe(*call(plain, X, pair)).specialization.arguments == {
        "x": Passed("*fp32", 16),
        "y": Group((numbers, Constant(None)), "Pair", ("a", "b")),
        "N": Constant(1),
    }


def test_a_call_is_the_same_for_every_gpu_and_spelling_of_defaults(plain):
    source, target, options = call(plain, X, 2)
    found = [describe(source, target, given) for given in (None, {"num_warps": 4}, options)]
    found += [describe(*call(plain, X, 2, sm=sm)) for sm in (80, 89, 100)]
    assert len({each.specialization.key for each in found}) == 1
    assert found[0].specialization.options == found[0].specialization.environment == {}


def test_only_variables_that_change_code_are_recorded(plain, monkeypatch):
    before = describe(*call(plain, X, 2)).specialization
    for name in ("TRITON_DISABLE_LINE_INFO", "MLIR_ENABLE_TIMING", "DISABLE_MMA_V3"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    assert describe(*call(plain, X, 2)).specialization == replace(
        before, options={"enable_fp_fusion": False}, environment={"DISABLE_MMA_V3": "true"}
    )


@pytest.mark.parametrize(
    "options",
    [{"ir_override": "k.ptx"}, {"extern_libs": {"a": "a.bc"}}, {"instrumentation_mode": "consan"}],
)
def test_options_that_bring_their_own_code_are_uncapturable(plain, options):
    with pytest.raises(Uncapturable, match=next(iter(options))):
        describe(*call(plain, X, 2)[:2], options)


@pytest.mark.parametrize("name", ["TRITON_OVERRIDE_ARCH", "TRITON_KERNEL_OVERRIDE"])
def test_overrides_are_uncapturable(plain, monkeypatch, name):
    arguments = call(plain, X, 2)
    monkeypatch.setenv(name, "1")
    with pytest.raises(Uncapturable, match=name):
        describe(*arguments)


def test_an_unknown_attribute_is_uncapturable(plain):
    source, target, options = call(plain, X, 2)
    source.attrs[0,] = [["tt.pointer_range", 32]]
    with pytest.raises(Uncapturable, match=r"a\.k: argument x: its attribute tt\.pointer_range"):
        describe(source, target, options)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return TENSOR", "it reads TENSOR, and a value of type torch.Tensor"),
        ("return os.environ['N']", "it reads os.environ"),
        ("return os.getpid()", "it reads os.getpid"),
        ("return getattr(torch, 'int8')", "the module torch is used as a value"),
        ("import torch", "it imports torch"),
        ("return open('n')", r"it calls open\(\)"),
        ("global N; N = 1", "it assigns to the outer variable N"),
        ("return LOOP", "contains itself"),
    ],
)
def test_what_cannot_be_described_names_its_place(tmp_path, body, cause):
    text = f"""
        import os, torch
        TENSOR, LOOP = torch.zeros(1), []
        LOOP.append(LOOP)
        @triton.constexpr_function
        def size():
            {body}
        @triton.jit
        def k(): size()
    """
    main = load(tmp_path / "a.py", text)
    with pytest.raises(Uncapturable, match=cause) as caught:
        describe(*call(main.k))
    assert (caught.value.file, caught.value.line) == (main.__file__, 8)


VALUES = [
    *(None, True, 1, 1.0, -0.0, "1", b"1", float("nan"), float("-inf"), np.float32(1), range(3)),
    *((1,), [1], {1}, {1: 2}, (tl.constexpr(1),), tl.constexpr((1,)), torch.bfloat16),
    *(tl.float16, tl.int1, tl.pointer_type(tl.int8), tl.pointer_type(tl.int8, const=True)),
    *(tl.PropagateNan.ALL, tl.exp, gl.exp, tl.sum, gl.sum, triton.cdiv, max),
    gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_constant_survives_json(value):
    encoded = json.loads(json.dumps(encode(value), allow_nan=False))
    made = Rebuilder({"kernel": {"text": "k"}, "defined": {}}).value(encoded)
    assert repr(made) == repr(value)


def test_no_two_constants_are_spelt_alike():
    assert len({str(Constant(encode(value))) for value in VALUES}) == len(VALUES)


def test_libraries_leave_nothing_in_doubt(tmp_path):
    """A doubt costs a run of the front end for each kernel that is served."""
    before = language_digest(False)
    for name in ("torch._inductor.runtime.triton_helpers", "fla.ops.gla", "liger_kernel.ops"):
        importlib.import_module(name)
    assert language_digest(False).startswith(before)
    assert not describe(*call(sample(tmp_path).kernel, X, 3)).is_incomplete
