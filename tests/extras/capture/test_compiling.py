import json
import pickle
import subprocess
import sys
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kbundle.compiler.jobs import CrashError
from kbundle.compiler.languages import LANGUAGES
from kbundle.compiler.pool import Pool
from kbundle.compiler.triton.compiled import describe_compiled
from kbundle.jits.triton.describing import describe
from kbundle.jits.triton.front_end import front_end_digest
from kbundle.model.definitions import Definitions
from kbundle.model.errors import CompileError
from kbundle.model.specializations import Specialization
from kbundle.model.targets import Target
from kbundle.providers.captured.jobs import compile_all
from tests.extras.capture.calls import call, load

X = torch.zeros(64, 64)
COPY = """
    @triton.jit
    def kernel(x, y, N: tl.constexpr):
        i = tl.arange(0, N)
        tl.store(y + i, tl.load(x + i))
"""


@pytest.fixture(scope="module")
def pool():
    pool = Pool(1)
    yield pool
    pool.close()


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))

    def write(text, name="program", **given):
        module = load(tmp_path / f"{name}.py", text, **given)
        monkeypatch.setitem(sys.modules, name, module)
        return module

    return write


def job_of(source, target, options):
    """Through JSON, as a trace carries it."""
    found = describe(source, target, options).specialization
    text = json.dumps([found.definitions.to_json(), found.to_json()], allow_nan=False)
    definitions, specialization = json.loads(text)
    return Specialization.from_json(specialization, Definitions.from_json(definitions), target.arch)


@pytest.fixture
def same_as_stock(pool, monkeypatch):
    def check(kernel, *args, **kwargs):
        source, target, options = arguments = call(kernel, *args, **kwargs)
        driver = SimpleNamespace(get_current_target=lambda: target)
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        job = job_of(*arguments)
        outcome = compile_all([job], pool)[0].outcome
        assert not outcome.rejected
        stock = triton.compile(source, target, options)
        function = outcome.functions[job.kernel]
        assert function == describe_compiled(stock, source.signature)[1]
        assert outcome.front_end == front_end_digest(*arguments)
        return function

    return check


def test_closures_module_attributes_and_function_constants(program, same_as_stock):
    config = program(
        """
        BLOCK = 64
        exp = tl.exp

        @triton.jit(noinline=True)
        def twice(v, by=2):
            return v * by
        """,
        "config",
    )
    main = program(
        """
        from triton.language.extra.libdevice import tanh
        from triton.language.extra import libdevice
        log = libdevice.fast_logf
        LOW = tl.constexpr(float("-inf"))
        STEP = tl.constexpr(3)

        @triton.jit
        def power(v, N: tl.constexpr):
            if N == 0:
                return v
            else:
                return v * power(v, N - 1)

        @triton.jit
        def negated(v):
            return -v

        def scaled(factor):
            @triton.jit
            def scale(v):
                return v * factor
            return scale

        def make(inner):
            @triton.jit(repr=lambda s: f"kernel_{s.constants['KIND']}")
            def kernel(x, n, bias, ACT: tl.constexpr, KIND: tl.constexpr):
                STEP = STEP + 1
                i = tl.arange(0, config.BLOCK) * STEP + config.twice(n)
                v = config.exp(log(tanh(tl.load(x + i, i < n, LOW))))
                v = tl.maximum(v, 0.0, propagate_nan=tl.PropagateNan.ALL)
                if bias is not None:
                    v += tl.load(bias)
                tl.store(x + i, ACT(inner(power(v, 2))).to(KIND))
            return kernel
        """,
        config=config,
    )
    kernel = main.make(main.scaled(tl.constexpr(3.0)))
    function = same_as_stock(kernel, X, 7, None, main.negated, tl.float16)
    assert function.symbol == "kernel_fp16"


def test_defaults_from_the_limits_of_torchs_dtypes(program, same_as_stock):
    main = program("""
        import torch
        FLOATS, INTEGERS = torch.finfo(torch.float8_e4m3fn), torch.iinfo(torch.int8)

        @triton.jit
        def kernel(x, LOW: tl.constexpr = INTEGERS.min, HIGH: tl.constexpr = FLOATS.max):
            tl.store(x, tl.clamp(tl.load(x), LOW, HIGH))
    """)
    assert same_as_stock(main.kernel, X).symbol == "kernel"


def test_tuples_are_flattened_and_constants_left_out(program, same_as_stock):
    main = program("""
        from typing import NamedTuple

        class View(NamedTuple):
            data: object
            strides: tuple
            bias: object = None

        @triton.jit
        def kernel(view, out, flag, scale, big: tl.uint64, SHAPE: tl.constexpr):
            i = tl.arange(0, SHAPE[0]) * view.strides[0] + view.strides[1]
            moved = View(view.data + big, view.strides, 1)
            tl.store(out + i, tl.load(moved.data + i, flag) * scale)
    """)
    function = same_as_stock(main.kernel, main.View(X, (32, 1)), X.half(), True, 0.5, 3, (64, 2))
    assert [(p.kind, p.type, p.dtype, p.multiple_of, p.const) for p in function.parameters] == [
        ("pointer", "*fp32", "float32", 16, True),
        ("scalar", "i32", "int32", 16, False),
        ("pointer", "*fp16", "float16", 16, False),
        ("scalar", "u1", "bool", 1, False),
        ("scalar", "fp32", "float32", 1, False),
        ("scalar", "u64", "uint64", 1, False),
        *[("scratch", "*i8", None, 1, False)] * 2,
    ]


def test_constexpr_functions_enums_dataclasses_and_externs(program, same_as_stock):
    main = program("""
        import dataclasses, enum, functools, math
        import torch
        from triton.language import core

        class Mode(enum.IntEnum):
            SUM = 1
            MAX = 2

        @dataclasses.dataclass(frozen=True)
        class Tiling:
            rows: int
            widths: tuple = (1, 2)

            @property
            def size(self):
                return rounded(self.rows * self.widths[-1])

        SIZES = {torch.float16: [2], torch.float32: [4]}
        MAX = tl.constexpr(Mode.MAX)
        POINTER = tl.pointer_type(tl.int32)

        @functools.cache
        def rounded(n):
            return 2 ** math.ceil(math.log2(n))

        @triton.constexpr_function
        def width(tiling, dtype, *, extra=1):
            assert dtype.itemsize == SIZES[dtype][0] and Tiling(1).size == 2
            return tiling.size * dtype.itemsize << extra

        @core.extern
        def lane(_semantic=None):
            return core.inline_asm_elementwise(
                "mov.u32 $0, %laneid;", "=r", [], core.int32, True, 1, _semantic=_semantic
            )

        @triton.jit
        def kernel(x, MODE: tl.constexpr, TILING: tl.constexpr, DTYPE: tl.constexpr):
            N: tl.constexpr = width(TILING, DTYPE)
            v = tl.load(x.to(POINTER) + tl.arange(0, N)) + lane()
            if tl.target_info.cuda_capability_geq(9, 0):
                v += 1
            tl.store(x, tl.max(v) if MODE == MAX else tl.sum(v))
    """)
    for sm in (80, 90):
        same_as_stock(main.kernel, X, main.Mode.MAX, main.Tiling(12), torch.float16, sm=sm)


@pytest.mark.parametrize("sm", [80, 90])
def test_host_and_device_descriptors(program, same_as_stock, sm):
    main = program("""
        @triton.jit
        def kernel(source, target, other, n):
            made = tl.make_tensor_descriptor(other, [n, n], [n, 1], [16, 16])
            target.store([0, 0], source.load([0, 0]) + made.load([0, 0]))
    """)
    descriptor = TensorDescriptor.from_tensor(X, [16, 16])
    function = same_as_stock(main.kernel, descriptor, descriptor, X, 64, sm=sm)
    arrays = [(p.type, p.const) for p in function.parameters if p.kind in ("pointer", "tensormap")]
    first = "nvTmaDesc" if sm == 90 else "*fp32"
    assert arrays == [(first, True), (first, False), ("*fp32", True)]
    assert bool(function.parameters[-2].scratch) == (sm == 90)


def test_gluon_with_layouts_and_aggregates(program, same_as_stock):
    main = program("""
        from triton.experimental import gluon
        from triton.experimental.gluon import language as gl
        from triton.experimental.gluon.language import arange
        from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
        from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

        fetch = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
        SHARED = gl.NVMMASharedLayout(64, 32)
        BLOCKED = gl.constexpr(gl.BlockedLayout([1, 1], [2, 16], [4, 1], [1, 0]))

        @tl.core._aggregate
        class Row:
            start: gl.tensor
            size: gl.constexpr

            @gluon.constexpr_function
            def __init__(self, start, size):
                self.start, self.size = start, gl.constexpr(size)

            @gluon.jit
            def addresses(self, layout: gl.constexpr):
                return self.start + arange(0, self.size, layout)

        @gluon.jit
        def kernel(tiles, x, y, LAYOUT: gl.constexpr):
            tile = gl.allocate_shared_memory(gl.float32, [16, 16], tiles.layout)
            ready = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
            mbarrier.init(ready, 1)
            mbarrier.expect(ready, 1024)
            fetch(tiles, [0, 0], ready, tile)
            mbarrier.wait(ready, 0)
            v = gl.load(Row(x, 16).addresses(LAYOUT)) + gl.sum(tile.load(BLOCKED), 0)
            gl.store(Row(y, 16).addresses(LAYOUT), v)
    """)
    tiles = main.TensorDescriptor.from_tensor(X, [16, 16], main.SHARED)
    function = same_as_stock(main.kernel, tiles, X, X, main.gl.SliceLayout(0, main.BLOCKED.value))
    arrays = [p.const for p in function.parameters if p.kind in ("pointer", "tensormap")]
    assert arrays == [True, True, False]


def test_options_and_variables_reach_the_worker(program, same_as_stock, monkeypatch):
    main = program("""
        @triton.jit
        def kernel(x):
            at = x + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
            v = tl.load(at)
            tl.store(at, tl.dot(v, v) * v + v)
    """)
    plain = same_as_stock(main.kernel, X)
    unfused = same_as_stock(main.kernel, X, enable_fp_fusion=False)
    assert same_as_stock(main.kernel, X, num_warps=2).block == (64, 1, 1)
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    assert len({plain.code, unfused.code, same_as_stock(main.kernel, X).code}) == 3


def test_only_pointers_that_are_never_written_are_const(program, same_as_stock):
    main = program("""
        @triton.jit
        def kernel(bounds, walked, flags, out, left, right, counter, hidden, swapped, n):
            if tl.load(bounds) < 0:
                return
            for _ in range(tl.load(bounds + 1)):
                tl.store(out, tl.load(walked) + tl.load(flags))
                walked += n
                out, swapped = swapped + n, out
            if n > 3:
                either = left
            else:
                tl.atomic_add(counter, 1.0)
                either = right
            tl.store(either, 1.0)
            tl.store(hidden.to(tl.int64).to(tl.pointer_type(tl.int8)), 1)
    """)
    function = same_as_stock(main.kernel, X.int(), X, X.bool(), *[X] * 6, 5)
    assert [p.const for p in function.parameters[:9]] == [True] * 3 + [False] * 6


def test_sibling_regions_do_not_confuse_their_values(program, same_as_stock):
    main = program("""
        @triton.jit
        def kernel(read, written, n):
            if n > 3:
                tl.store(written + n, 1.0)
            if n > 5:
                tl.store(written, tl.load(read + n))
    """)
    function = same_as_stock(main.kernel, X, X, 5)
    assert [p.const for p in function.parameters[:2]] == [True, False]


def test_a_script_and_its_copy_have_one_front_end(tmp_path, same_as_stock):
    text = """
        @triton.jit
        def one():
            return 1

        @triton.jit
        def kernel(x, F: tl.constexpr):
            tl.store(x, one() + F())
    """
    main = load(tmp_path / "train.py", text, "__main__")
    same_as_stock(main.kernel, X, main.one)


def test_a_rejection_is_cached_and_names_todays_line(program, pool, cold_cache):
    text = """
        @triton.jit
        def helper(N: tl.constexpr):
            tl.static_assert(N < 8, "too wide")

        @triton.jit
        def kernel(N: tl.constexpr):
            helper(N)
    """
    for blank in (0, 5):
        main = program("\n" * blank + text)
        (result,) = compile_all([job_of(*call(main.kernel, 8))], pool)
        assert result.cached == bool(blank)
        assert result.rejection == (
            f'{main.__file__}:{6 + blank}: in `tl.static_assert(N < 8, "too wide")`: too wide'
        )


def test_a_cached_job_needs_neither_a_worker_nor_triton(program, pool, cold_cache):
    job = job_of(*call(program(COPY).kernel, X, X, 64))
    first, again, other = compile_all([job, job, replace(job, target=Target(80))], pool)
    assert first == again
    assert not first.cached
    assert first.outcome.module != other.outcome.module
    script = (
        "import pickle, sys; from kbundle.providers.captured.jobs import compile_all\n"
        "(result,) = compile_all([pickle.load(sys.stdin.buffer)], None)\n"
        "assert result.cached and 'triton' not in sys.modules\n"
        "pickle.dump(result.outcome, sys.stdout.buffer)"
    )
    answer = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(job))
    assert pickle.loads(answer) == first.outcome


def test_an_outcome_holds_nothing_of_this_machine(program, pool):
    (result,) = compile_all([job_of(*call(program(COPY).kernel, X, X, 64))], pool)
    metadata, image = result.outcome.metadata, result.outcome.module.image
    assert (metadata["name"], metadata["num_warps"]) == ("kernel", 4)
    assert not {"hash", "target"} & metadata.keys()
    assert "/" not in json.dumps(metadata)
    assert not [text for text in (b"/tmp", b"debug_line", b"ptx_txt") if text in image]


def test_a_crash_is_retried_and_then_names_the_kernel(program, cold_cache):
    class Crashing:
        size, tries = 1, 0

        def submit(self, job):
            self.tries += 1
            future = Future()
            future.set_exception(CrashError("it was killed"))
            return future

    workers = Crashing()
    with pytest.raises(CompileError, match=r"twice on program\.kernel for sm_90a: it was killed"):
        compile_all([job_of(*call(program(COPY).kernel, X, X, 64))], workers)
    assert workers.tries == 2


def test_no_recipe_can_name_the_back_end():
    with pytest.raises(KeyError):
        LANGUAGES["kbundle.jits.triton.backend:BACKEND"]
