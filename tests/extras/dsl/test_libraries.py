"""FlashAttention 4 and quack, from their packages. Their kernels are served with no trace."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.extras.dsl.conftest import ABSOLUTE_PATH, GALLERY, PROGRAMS, TRACED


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


def test_a_change_to_quack_is_named_and_is_a_miss_only_if_it_changes_the_code(norm):
    rmsnorm = "sys.modules['quack.rmsnorm']"
    changes = {
        "size": "os.environ['ROWS'] = '7'",
        "unread": f"{rmsnorm}.SETTING = 2",
        "variable": "os.environ['QUACK_SETTING'] = '2'",
        "rsqrt": "cutlass.cute.math.rsqrt = cutlass.cute.math.sqrt",
        "helper": f"{rmsnorm}.row_reduce = lambda *a, **k: 1.0",
    }
    said = norm.after_each("quack", changes)
    assert said["size"] == said["unread"] == ""
    assert f"{TRACED}the variable QUACK_SETTING differs (shipped absent, now 2)" in said["variable"]
    assert "a global or a class of cutlass.cute.math differs" in said["rsqrt"]
    assert "quack.rmsnorm.row_reduce leads to __main__.<lambda>" in said["helper"]
    missed = {name for name, text in said.items() if "the traced module differs" in text}
    assert missed == {"rsqrt", "helper"}


def test_quack_serves_from_another_folder_until_a_file_that_its_trace_ran_is_edited(norm):
    shutil.copytree(Path(find_spec("quack").origin).parent, norm / "quack")
    assert not norm.served().traced
    norm.edit("quack/rmsnorm.py", "cute.math.rsqrt(", "cute.math.sqrt(")
    printed = norm.served(status=1).printed
    assert f"{TRACED}the source file of quack.rmsnorm differs" in printed
    assert "the traced module differs" in printed
    assert not ABSOLUTE_PATH.search(norm.host_code())


def test_an_unknown_release_of_the_library_is_traced(norm):
    metadata = "Metadata-Version: 2.1\nName: quack-kernels\nVersion: 9.0\n"
    norm.write({"quack_kernels-9.0.dist-info/METADATA": metadata})
    served = norm.served()
    assert (served.compiled, served.traced) == (False, {"quack.rmsnorm"})
