"""The `ptxas` that some releases of torch bring is known by its release."""

from pathlib import Path

import pytest
import triton

from tests.extras.capture.program import script

GENERATED = """
    __name__ = "torch._inductor.runtime.compile_tasks.kernel"

    @triton.jit
    def fill(x):
        tl.store(x, 1.0)

    fill[(1,)](Buffer())
"""


def torchs_assembler(program, cpu, release):
    """Each wheel's is another file, with the text that `--version` prints in it."""
    own = max(Path(triton.__file__).parent.glob("backends/nvidia/bin/ptxas*"))
    name = f"{cpu}/torch/bin/ptxas"
    program.write({name: f'#!/bin/sh\n# {cpu}: {release}\nexec {own} "$@"\n'})
    (program / name).chmod(0o755)
    return dict.fromkeys(["TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"], str(program / name))


def ship_with(program, variables):
    with pytest.MonkeyPatch.context() as changed:
        for name, value in variables.items():
            changed.setenv(name, value)
        program.json("ship")


def test_a_bundle_serves_beside_the_same_release_for_another_cpu_and_no_other(program):
    release = "Cuda compilation tools, release 13.0, V13.0.88"
    program.capture({"main.py": script(GENERATED)})
    ship_with(program, torchs_assembler(program, "x86_64", release))
    assert program.served(**torchs_assembler(program, "aarch64", release)).names() == ["fill"]
    later = torchs_assembler(program, "aarch64", release.replace("88", "89"))
    assert "from another assembler" in program.served(status=1, **later).stderr


def test_a_bundle_that_knows_it_by_its_content_goes_on_serving(program):
    tools = torchs_assembler(program, "x86_64", "Cuda compilation tools, release 13.0, V13.0.88")
    program.capture({"main.py": script(GENERATED)})
    (link := program / "ptxas").symlink_to(tools["TRITON_PTXAS_PATH"])
    ship_with(program, dict.fromkeys(tools, str(link)))
    assert program.served(**tools).names() == ["fill"]


def test_code_from_the_toolkit_that_flashinfer_found_serves_a_blackwell_with_none(program):
    finding_none = """
    import sys
    if sys.argv[1:]:
        sys.modules["flashinfer.triton"] = sys
    """
    program.capture({"main.py": script(finding_none, GENERATED)}, devices=["b200"])
    ship_with(program, torchs_assembler(program, "x86_64", "A toolkit's"))
    assert program.served("flashinfer", device="b200").names() == ["fill"]
    assert "from another assembler" in program.served(status=1, device="b200").stderr
