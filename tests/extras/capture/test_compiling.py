import json
import sys
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from kbundle.capture.triton.describing import describe, front_end_digest
from kbundle.compiler.captured import CapturedJob, compile_captured
from kbundle.compiler.pool import Pool
from kbundle.compiler.triton.compiled import describe_compiled
from kbundle.model.kernel_source import KernelSource
from kbundle.model.specializations import Specialization
from kbundle.model.targets import Target
from tests.extras.capture.calls import call, load

X = torch.zeros(64, 64)
COPY = """
    @triton.jit
    def kernel(x, y, N: tl.constexpr):
        i = tl.arange(0, N)
        tl.store(y + i, tl.dot(tl.load(x + i), tl.load(x + i)) if N == 2 else tl.load(x + i))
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
    found = describe(source, target, options)
    text = json.dumps([found.source.to_json(), found.specialization.to_json()], allow_nan=False)
    code, specialization = json.loads(text)
    return CapturedJob(
        KernelSource.from_json(code),
        Specialization.from_json(specialization),
        Target(target.arch, "a" if target.arch >= 90 else ""),
    )


@pytest.fixture
def same_as_stock(pool, monkeypatch):
    def check(kernel, *args, **kwargs):
        source, target, options = arguments = call(kernel, *args, **kwargs)
        driver = SimpleNamespace(get_current_target=lambda: target)
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        job = job_of(*arguments)
        outcome = compile_captured([job], pool)[0].outcome
        assert not outcome.rejected
        stock = triton.compile(source, target, options)
        function = outcome.functions[job.specialization.kernel]
        assert function == describe_compiled(stock, source.signature, job.target)[1]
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
