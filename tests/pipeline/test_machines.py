"""Stages on different machines: each has the checkout, its own cache, and what it was passed."""

import shutil

import pytest

from tests import double as driver_double
from tests import sample
from tests.project import ROOT, Project

NO_COMPILER = """
    import sys
    sys.modules["cuda.bindings.nvrtc"] = None
"""
ON_A_SCRIPTED_GPU = """
    if not kbundle.is_dry_run():
        from tests.double import Double
        Double.attach().on_launch = lambda launch: 10 if launch.block[0] == 256 else 20
    scale("float32", 1000)
"""


@pytest.fixture
def machine(tmp_path):
    def machine(name, received_from=None):
        project = sample.write(Project(tmp_path / name / "checkout"), ON_A_SCRIPTED_GPU)
        if received_from:
            shutil.copytree(received_from / "kbundle-out", project / "kbundle-out")
            if (received_from / "tuning.json").exists():
                shutil.copy(received_from / "tuning.json", project.folder)
        return project

    return machine


def run(project, *words, **env):
    process = project.spawn(*words, env={"KBUNDLE_CACHE": str(project / "../cache"), **env})
    return "".join(process.communicate()), process.returncode


def test_build_tune_replay_and_prune_each_run_on_their_own_machine(machine, tmp_path):
    builder = machine("cpu-1")
    assert run(builder, "build")[1] == 0

    gpu = machine("gpu", builder)
    Project(tmp_path / "site").write({"sitecustomize.py": NO_COMPILER})
    env = driver_double.environment([driver_double.H100])
    env |= {"PYTHONPATH": f"{tmp_path / 'site'}:{ROOT}", "PATH": "/nowhere"}
    for words in (["tune"], ["replay", "--on-device"]):
        output, status = run(gpu, *words, **env)
        assert status == 0, output
    assert not (gpu / "../cache").exists()

    pruner = machine("cpu-2", gpu)
    for words in (["prune", "--require-tuned"], ["check"]):
        output, status = run(pruner, *words)
        assert status == 0, output
    assert sample.shipped(pruner) == {("scale", "float", 256, "sm_90")}

    alone = machine("alone")
    shutil.copy(gpu / "tuning.json", alone.folder)
    alone.run("ship")
    assert (alone / sample.BUNDLE).read_bytes() == (pruner / sample.BUNDLE).read_bytes()


def test_prune_refuses_a_build_from_another_toolchain(machine, tmp_path):
    older = """
        from kbundle.compiler.cuda import toolkit
        toolkit.find_nvrtc().toolchain["nvrtc"] = "0.1"
    """
    Project(tmp_path / "site").write({"sitecustomize.py": older})
    builder = machine("cpu-1")
    assert run(builder, "build", PYTHONPATH=str(tmp_path / "site"))[1] == 0
    builder.run("replay")
    assert "was built with nvrtc 0.1, and this machine has 1" in machine("cpu-2", builder).fails(
        "prune"
    )
