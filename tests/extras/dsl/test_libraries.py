"""FlashAttention 4 and quack, from their packages. Their kernels are served with no trace."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.extras.dsl.conftest import GALLERY, PROGRAMS

TRACED = "is traced afresh"
PATCH = "import cutlass.cute as c; c.math.rsqrt = lambda x, **_: x"
"""Of CuTe DSL itself, which no key that is taken before tracing covers."""


@pytest.fixture
def norm(shipped):
    return shipped(PROGRAMS / "norm.py")


def own(run):
    return [launch for launch in run.launches if launch.name.startswith("kernel_cutlass")]


def test_attention_forward_backward_and_varlen_are_served_with_stock_code(app):
    report = app.of(GALLERY / "flash-attention/main.py").json("ship")
    assert not report["check"]["traced"]
    served = app.served()
    assert (served.compiled, served.traced) == (False, set())
    assert own(served) == own(app.stock())
    assert sum("FlashAttentionForward" in launch.name for launch in own(served)) == 2
    assert any("FlashAttentionBackward" in launch.name for launch in own(served))


def test_attention_ships_for_the_other_cards(app):
    """The library has no backward pass for an A100."""
    app.of(GALLERY / "flash-attention/main.py", devices=["a100", "b200"])
    app.edit("main.py", "out.sum().backward()", "raise SystemExit")
    assert app.json("replay")["candidates"] == app.json("prune")["candidates"] == 2
    served = app.served(device="b200")
    assert ["Sm100" in launch.name for launch in own(served)] == [True]
    assert not served.traced


def test_quacks_operators_and_gemm_are_served_with_stock_code(app):
    app.of(GALLERY / "quack/main.py", 'host_code = true\nuntuned = "first"')
    report = app.json("ship")
    assert [each["kernel"] for each in report["prune"]["untuned"]] == [
        "quack.gemm_interface.gemm_tuned"
    ]
    *operators, gemm = own(served := app.served())
    assert (served.compiled, served.traced) == (False, {"cutlass.utils.hardware_info"})
    assert "GemmDefault" in gemm.name
    app.edit("main.py", "gemm(x.detach(), x.detach().T)", "")
    assert operators == own(app.stock())


def test_a_gemm_with_a_generated_epilogue_is_served_and_another_is_a_miss(app):
    main = """
        import sys, torch
        from quack.gemm_interface import gemm_act

        x = torch.ones(128, 128, device="cuda", dtype=torch.bfloat16)
        gemm_act(x, x, activation=[*sys.argv, "relu"][1], tuned=False)
    """
    app.capture({"main.py": main}, table="host_code = true").json("ship")
    assert app.served().traced == {"cutlass.utils.hardware_info"}
    assert "KernelMissingError" in app.served("relu_sq", status=1).printed


def test_a_shortcut_serves_any_size_that_is_not_compiled_in(norm):
    assert not norm.served(ROWS="7").traced


@pytest.mark.parametrize(
    "env",
    [
        {"CHANGE": "import quack.reduce as r; r.SETTING = 2"},
        {"QUACK_SETTING": "2"},
    ],
    ids=["global", "variable"],
)
def test_a_harmless_change_falls_back_to_the_key_after_tracing(norm, env):
    served = norm.served(**env)
    assert (served.compiled, served.traced) == (False, {"quack.rmsnorm"})
    assert TRACED in served.printed


def test_an_edited_or_replaced_helper_is_a_miss(norm):
    replaced = "import sys; sys.modules['quack.rmsnorm'].row_reduce = lambda *a, **k: 1.0"
    assert "traced from something else" in norm.served(CHANGE=replaced, status=1).printed
    shutil.copytree(Path(find_spec("quack").origin).parent, norm / "quack")
    assert not norm.served().traced
    norm.edit("quack/rmsnorm.py", "cute.math.rsqrt(", "cute.math.sqrt(")
    assert "traced from something else" in norm.served(status=1).printed


def test_check_fails_where_a_shortcut_and_tracing_disagree(norm, monkeypatch):
    """The log ships the other code too, so that there is no miss to fail on."""
    logging = {"CHANGE": PATCH, "QUACK_SETTING": "2", "KBUNDLE_MISS_LOG": "misses.jsonl"}
    norm.served(flags=["--host-code"], **logging)
    norm.json("prune", "--trace", "misses.jsonl")
    monkeypatch.setenv("CHANGE", PATCH)
    report = norm.json("check", "--host-code", status=1)
    assert not report["misses"]
    assert ["gives other code than tracing" in c["message"] for c in report["changed"]] == [True]


def test_an_unknown_release_of_the_library_is_traced(norm):
    metadata = "Metadata-Version: 2.1\nName: quack-kernels\nVersion: 9.0\n"
    norm.write({"quack_kernels-9.0.dist-info/METADATA": metadata})
    served = norm.served()
    assert (served.compiled, served.traced) == (False, {"quack.rmsnorm"})
