"""Files that a release wrote must open, whole, for ever. Never regenerate them: add a folder.

Each folder holds what `tests.sample` gave in that version, with the recipe beside the files. Its
winner is made up, so that the bundle has one.
"""

import shutil
from pathlib import Path

import pytest

import kbundle
from kbundle.bundle.reader import Bundle
from tests import sample
from tests.project import Project

VERSIONS = sorted(Path(__file__).parent.glob("v*"))
each_version = pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)


@each_version
def test_an_old_bundle_opens_whole_and_launches(folder, double):
    Bundle(folder / "demo.kbundle").verify()
    kernels = kbundle.load(folder / "demo.kbundle")
    x = kbundle.empty(1000)
    kernels["scale"](x, 1000)
    kernels["fill"](x, 1)
    assert [(launch.function, launch.grid, launch.block) for launch in double.launches] == [
        ("_Z5scaleIfLi256EEvPT_i", (4, 1, 1), (256, 1, 1)),
        ("fill", (1, 1, 1), (32, 1, 1)),
    ]


@each_version
def test_an_old_bundle_still_passes_its_gate(folder, tmp_path):
    project = sample.write(Project(tmp_path))
    shutil.copytree(folder, project.folder, dirs_exist_ok=True)
    assert project.json("check")["launches"] == 1


@each_version
def test_an_old_trace_miss_log_and_tuning_file_still_prune(folder, tmp_path):
    project = sample.write(Project(tmp_path))
    shutil.copytree(folder, project.folder, dirs_exist_ok=True)
    project.run("build")
    project.run("prune", "--trace", "trace.json", "--trace", "misses.jsonl", "-o", "new.kbundle")
    assert sample.shipped(project, "new.kbundle") == {
        ("scale", "float", 256, "sm_90"),
        ("scale", "int", 128, "sm_90"),
        ("fill", "sm_90"),
    }
