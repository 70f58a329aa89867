"""One thing is changed in production. What is then served is stock Triton's code, or a miss."""

import os
import random

import pytest

from tests.extras.capture.program import script

SEEDS = range(int(os.environ.get("KBUNDLE_TEST_SEEDS", "1")))
LIBRARY = """
    import dataclasses, enum, functools, math, struct, typing
    from triton.language.extra.cuda import libdevice
    import shapes

    class Mode(enum.Enum):
        FAST = 1

    @dataclasses.dataclass
    class Tile:
        rows: int = 2

        @functools.cached_property
        def size(self):
            return self.rows * 3

    class Pair(typing.NamedTuple("Pair", [("first", int)])):
        pass

    @triton.jit
    def helper(v):
        return v + 1

    @triton.constexpr_function
    def extra(value):
        return getattr(value, "extra", 4)

    @triton.constexpr_function
    def tile_size():
        return TILE.size

    @triton.constexpr_function
    def depth():
        shape = SHAPE
        return shape.depth()

    @triton.constexpr_function
    def fill():
        return FILL[0]

    @triton.constexpr_function
    def scaled(by=5):
        return by * 2

    TILE, PAIR, SHAPE = Tile(), tl.constexpr(Pair(1)), shapes.Shape(1)
    MODE, FILL = tl.constexpr(Mode.FAST), [float("nan")]
"""
SHAPES = """
    import dataclasses

    @dataclasses.dataclass
    class Shape:
        rank: int

        def depth(self):
            return self.rank + 10
"""
CHANGES = {
    "tl.exp(v)": ["put(tl, 'exp', lib.libdevice.exp)", "put(tl, 'exp', tl.exp2)"],
    "tl.sigmoid(v)": [
        "put(tl.math, 'exp', tl.math.exp2)",
        "put(tl.sigmoid, '_src', tl.sigmoid.src.replace('1 +', '2 +'))",
    ],
    "v.sqrt()": ["put(tl.tensor, 'sqrt', tl.tensor.log)"],
    "tl.minimum(v, 99)": [
        "put(tl.minimum.__wrapped__, '__defaults__', (tl.PropagateNan.ALL, None))"
    ],
    "max(v, -99)": ["put_builtin('max', tl.minimum)"],
    "v.to(tl.float16).to(v.dtype)": ["put(tl, 'float16', tl.bfloat16)"],
    "v - 3": ["put(tl.tensor, '__sub__', tl.tensor.__add__)"],
    "v * math.pi": ["put(lib.math, 'pi', 3.0)"],
    "v * extra(MODE)": ["put(lib.Mode.FAST, 'extra', 9)"],
    "helper(v) * extra(helper)": ["put(lib.helper, 'extra', 9)"],
    "v * extra(PAIR)": ["put(lib.PAIR.value, 'extra', 9)"],
    "v * tile_size()": ["put(lib.TILE, 'size', 9)"],
    "v * depth()": ["edit_and_reload(lib)"],
    "v * scaled()": [
        "put(lib.scaled.fn, '__defaults__', (6,))",
        "put(lib.scaled.fn, '__code__', (lambda by: by * 7).__code__)",
    ],
    "tl.where(v > 0, v, fill())": [
        "put(lib, 'FILL', [-float('nan')])",
        "put(lib, 'FILL', [*lib.struct.unpack('>d', bytes([127, 252, *[0] * 6]))])",
    ],
}
"""By the term of a kernel that they change."""
MAIN = """
    import contextlib, importlib, pathlib, sys
    from unittest import mock
    import kbundle, shapes

    def put(owner, name, value):
        if name in ("__code__", "__defaults__"):
            undo.callback(setattr, owner, name, getattr(owner, name))
            return setattr(owner, name, value)
        undo.enter_context(mock.patch.object(owner, name, value, create=True))

    def put_builtin(name, value):
        known = triton.compiler.code_generator.CodeGenerator.builtin_namespace
        undo.enter_context(mock.patch.dict(known, [(name, value)]))

    def edit_and_reload(lib):
        path = pathlib.Path(shapes.__file__)
        undo.callback(importlib.reload, shapes)
        undo.callback(path.write_text, text := path.read_text())
        path.write_text(text.replace("+ 10", "+ 200"))
        lib.SHAPE = importlib.reload(shapes).Shape(1)

    result = []
    for name, change in eval(sys.argv[1]) if sys.argv[1:] else [(k, "0") for k in {kernels}]:
        sys.modules.pop("library", None)
        lib = importlib.import_module("library")
        with contextlib.ExitStack() as undo:
            eval(change)
            try:
                result.append(bool(getattr(lib, name)[(1,)](Buffer(), 7)))
            except kbundle.KernelMissingError:
                result.append(False)
"""


def kernel(name, terms):
    lines = [f"@triton.jit\ndef {name}(x, n):", "v = tl.load(x + n)"]
    return "\n    ".join([*lines, *(f"v = {term}" for term in terms), "tl.store(x, v)\n\n"])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_change_is_a_miss_if_and_only_if_stock_triton_makes_other_code(program, seed):
    rng = random.Random(seed)
    terms = rng.sample([*CHANGES], len(CHANGES))
    # A NaN would swallow the terms that come after it.
    terms.sort(key=lambda term: "fill" in term)
    kernels = {f"kernel{n}": terms[n::3] for n in range(3)}
    library = script(LIBRARY, *(kernel(name, own) for name, own in kernels.items()))
    main = script(MAIN.format(kernels=[*kernels]))
    program.capture({"main.py": main, "library.py": library, "shapes.py": SHAPES}).json("ship")
    runs = [(name, "0") for name in kernels]
    for name, own in kernels.items():
        for change in (change for term in own for change in CHANGES[term]):
            runs += [(name, change), (rng.choice(sorted(kernels.keys() - {name})), change)]
    stock = [launch[1] for launch in program.stock(runs, TRITON_ALWAYS_COMPILE="1").launches]
    unchanged = dict(zip(kernels, stock, strict=False))
    alike = [code == unchanged[name] for (name, _), code in zip(runs, stock, strict=True)]
    assert not any(alike[len(kernels) :: 2]), "a change has no effect, and so tests nothing"
    served = program.served(runs)
    assert [*zip(runs, served.result, strict=True)] == [*zip(runs, alike, strict=True)]
    assert [launch[1] for launch in served.launches] == [
        code for code, same in zip(stock, alike, strict=True) if same
    ]


ASKING = """
    @triton.constexpr_function
    def ask(name):
        from triton.runtime import driver
        return driver.active.utils.get_device_properties(0)[name]

    @tl.core.builtin
    def is_ada(_semantic=None):
        return tl.constexpr(_semantic.builder.options.arch == "sm89")

    @triton.jit
    def sms(x):
        tl.store(x, ask("multiprocessor_count"))

    @triton.jit
    def warp(x):
        tl.store(x, ask("warpSize"))

    @triton.jit
    def capability(x):
        tl.store(x, 1 if tl.target_info.cuda_capability_geq(8, 9) else 2)

    @triton.jit
    def option(x):
        tl.store(x, 1 if is_ada() else 2)

    @triton.jit
    def vendor(x):
        tl.store(x, 1 if tl.target_info.is_cuda() else 2)

    import os, sys, kbundle
    result = {}
    triton.runtime.driver.active.set_current_device(int(os.environ.get("GPU", 0)))
    for kernel in (sms, warp, capability, option, vendor):
        try:
            kernel[(1,)](Buffer())
        except kbundle.KernelMissingError if sys.argv[1:] else () as error:
            result[kernel.__name__] = str(error)
"""


def test_code_that_asked_about_the_device_serves_only_those_that_answer_alike(program):
    program.capture({"main.py": script(ASKING)}, devices=["h100", "a100"]).json("ship")
    missed = program.served("catch", device="h100-pcie").result
    assert [*missed] == ["sms"]
    assert "for a device with MULTIPROCESSOR_COUNT=132" in missed["sms"]
    assert 'Add "h100-pcie" to `devices`' in missed["sms"]
    assert [*program.served("catch", device="l4").result] == ["sms", "capability", "option"]
    program.edit("kbundle.toml", "'a100'", "'h100-pcie'")
    program.json("ship")
    assert [*program.served("catch", device="h100-pcie h100", GPU="1").result] == ["sms"]
    for device in ("h100", "h100-pcie"):
        stock = program.stock(device=device, TRITON_ALWAYS_COMPILE="1")
        assert program.served(device=device).launches == stock.launches
    program.edit("main.py", "warpSize", "sm_clock_rate")
    assert "CLOCK_RATE differs between cards" in program.fails("replay")
