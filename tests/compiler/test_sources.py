"""What makes a build compile again, and what does not."""

import os
import shutil

import pytest

from tests import sample
from tests.project import Project


@pytest.fixture
def built(project, cold_cache):
    sample.write(project).write({"include/unused.h": "#define UNUSED 1\n"})
    assert project.json("build", "-j1")["compiled"] == 5
    return project


def compiled(project):
    report = project.json("build", "-j1")
    assert report["compiled"] + report["cached"] == report["candidates"]
    return report["compiled"]


def test_editing_a_header_however_deep_recompiles_and_undoing_it_does_not(built):
    built.edit("include/deep/two.h", "2", "3")
    assert compiled(built) == 5
    built.edit("include/deep/two.h", "3", "2")
    assert compiled(built) == 0


def test_other_files_and_times_and_the_folder_recompile_nothing(built, tmp_path):
    built.edit("include/unused.h", "1", "2")
    built.write({"include/new.h": "", "workload.py": ""})
    os.utime(built / "kernels.cu", (1, 1))
    built.edit("kbundle.toml", "block = 32", "block = 64")
    moved = Project(shutil.move(built.folder, tmp_path / "elsewhere é"))
    assert compiled(moved) == 0


@pytest.mark.parametrize(
    "setting", ['options = ["--use_fast_math"]', "defines = { A = 1 }", 'targets = ["sm_90a"]']
)
def test_each_compile_setting_is_in_the_key(built, setting):
    built.edit("kbundle.toml", "grid = 1", f"grid = 1\n{setting}")
    assert compiled(built) == 1


def test_a_new_value_compiles_only_its_candidates(built):
    built.edit("kbundle.toml", "[128, 256]", "[64, 128, 256]")
    assert compiled(built) == 2


def test_a_new_header_that_shadows_another_recompiles_and_one_that_is_shadowed_does_not(built):
    built.write({"factor.h": "#define FACTOR 7\n"})
    assert compiled(built) == 5
    built.edit("include/factor.h", "FACTOR TWO", "FACTOR 9")
    assert compiled(built) == 0


def test_a_header_under_a_false_condition_is_not_read(built):
    built.edit("kernels.cu", "template", '#ifdef NO\n#include "unused.h"\n#endif\ntemplate')
    assert compiled(built) == 5
    built.edit("include/unused.h", "1", "2")
    assert compiled(built) == 0


def test_a_header_that_a_macro_names_is_followed(built):
    built.edit("include/factor.h", '#include "deep/two.h"', '#define H "deep/two.h"\n#include H')
    assert compiled(built) == 5
    built.edit("include/unused.h", "1", "2")
    assert compiled(built) == 0
    built.edit("include/deep/two.h", "2", "3")
    assert compiled(built) == 5


def test_a_header_that_appears_changes_has_include(built):
    built.edit(
        "kernels.cu", "template", '#if __has_include("extra.h")\n#error seen\n#endif\ntemplate'
    )
    assert compiled(built) == 5
    built.write({"include/extra.h": ""})
    assert "seen" in built.run("build", status=1).stdout


def test_a_users_copy_of_a_toolkit_header_is_noticed(built):
    built.edit("kernels.cu", "template", "#include <cuda_fp16.h>\ntemplate")
    assert compiled(built) == 5
    built.write({"include/cuda_fp16.h": "\n"})
    assert compiled(built) == 5


@pytest.mark.parametrize("absolute", [False, True])
def test_headers_outside_the_recipes_folder_are_tracked(project, cold_cache, tmp_path, absolute):
    outside = shutil.move(sample.write(project) / "include", tmp_path / "outside")
    project.edit("kbundle.toml", '["include"]', f'["{outside if absolute else "../outside"}"]')
    assert [compiled(project), compiled(project)] == [5, 0]
    (outside / "deep/two.h").write_text("#define TWO 5\n")
    assert compiled(project) == 5


def test_one_header_by_two_paths_is_included_once(project):
    sample.write(project).write({"once.h": "#pragma once\nstruct Once {};\n"})
    both = '#include "once.h"\n#include "../project/once.h"\n'
    project.edit("kernels.cu", "template", both + "template")
    assert project.json("build", "-j1")["failed"] == []


def test_a_cached_rejection_is_dropped_when_a_header_changes(built):
    built.write({"include/deep/two.h": "#error not yet\n"})
    first, again = (built.json("build", "-j1", status=1) for _ in range(2))
    assert (first["compiled"], again["compiled"], len(again["failed"])) == (5, 0, 5)
    built.write({"include/deep/two.h": "#define TWO 4\n"})
    assert compiled(built) == 5
