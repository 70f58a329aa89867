"""What kbundle compiles is what nvcc would in the real folder, and a warm cache is a cold one."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

from kbundle.bundle.reader import Bundle
from kbundle.compiler import revision
from kbundle.compiler.pool import Pool
from kbundle.compiler.recipes import read_recipe
from kbundle.pipeline.build import build
from tests.compiler import trees
from tests.compiler.cuda.bench import both_compilers, needs_nvcc
from tests.project import Project

KERNEL = 'extern "C" __global__ void k(int (*x)[VAL]) {}\n'
"""Its signature spells the constant."""


@pytest.fixture(scope="module")
def workers():
    with closing(Pool(1)) as pool:
        yield pool


@pytest.fixture
def built(workers, cold_cache):
    """The constant in a project's kernel, and whether it was compiled."""

    def built(folder):
        report = build(read_recipe(folder), workers=workers)
        assert not report.failed, report.failed[0].message
        (variant,) = Bundle(report.bundle).variants()
        return int(re.search(r"\[(\d+)\]", variant.function.parameters[0].type)[1]), report.compiled

    return built


def app(root, compiler, source, files=(), include=(), more=""):
    recipe = trees.RECIPE.format(include=json.dumps([*include]), compiler=compiler) + f"    {more}"
    return Project(root / "app").write(
        {"kbundle.toml": recipe, "k.cu": source + KERNEL, **dict(files)}
    )


@needs_nvcc
@pytest.mark.parametrize(
    ("compiler", "seed"),
    [("nvrtc", seed) for seed in range(int(os.environ.get("TREES", 4)))] + [("nvcc", 100)],
)
def test_random_trees_and_edits_agree_with_nvcc_and_a_cold_cache(
    tmp_path, built, monkeypatch, compiler, seed
):
    tree = trees.Tree(tmp_path / "tree", random.Random(seed))
    recipe = trees.RECIPE.format(include=json.dumps(trees.INCLUDE), compiler=compiler)
    project = Project(tree.root / "app").write({"kbundle.toml": recipe})
    values = []
    while len(values) < 6 or len(set(values)) == 1:
        assert len(values) < 40, "no edit has made any difference"
        values.append(built(project.folder)[0])
        assert values[-1] == tree.value_under_nvcc()
        tree.edit(), tree.edit()
    built(project.folder)
    warm = (project / "kbundle-out/kernels.all.kbundle").read_bytes()
    monkeypatch.setenv("KBUNDLE_CACHE", str(tmp_path / "cold"))
    assert built(project.folder)[1] == 1
    assert (project / "kbundle-out/kernels.all.kbundle").read_bytes() == warm


@both_compilers
def test_dots_after_a_link_lead_where_the_system_says(tmp_path, built, compiler):
    files = {
        "config.h": "#define VAL 1\n",
        "../common/inc/a.h": '#include "../config.h"\n',
        "../common/config.h": "#undef VAL\n#define VAL 2\n",
    }
    project = app(tmp_path / "one", compiler, '#include "config.h"\n#include "lib/a.h"\n', files)
    (project / "lib").symlink_to("../common/inc")
    assert built(project.folder) == (2, 1)
    project.edit("../common/config.h", "2", "3")
    assert built(project.folder) == (3, 1)
    shutil.move(tmp_path / "one", tmp_path / "two")
    assert built(tmp_path / "two/app") == (3, 0)


@both_compilers
def test_dots_after_a_link_never_make_two_headers_one(tmp_path, built, compiler):
    files = {
        "a.h": "#pragma once\nconstexpr int A = __LINE__;\n",
        "b.h": "#ifndef B_H\n#define B_H\n#endif\n",
        "../common/a.h": "constexpr int B = 10;\n",
        "../common/b.h": "#define VAL (A + B)\n",
        "../common/inc/other.h": "",
    }
    names = ("a.h", "b.h", "lib/../a.h", "lib/../b.h", "lib/../../app/a.h")
    project = app(tmp_path, compiler, "".join(f'#include "{name}"\n' for name in names), files)
    (project / "lib").symlink_to("../common/inc")
    assert built(project.folder)[0] == 12


@both_compilers
def test_a_header_that_a_macro_names_by_absolute_path_is_tracked(tmp_path, built, compiler):
    (header := tmp_path / "cfg.h").write_text("#define VAL 1\n")
    project = app(
        tmp_path, compiler, "#include CFG\n", more=f"defines = {{ CFG = '\"{header}\"' }}"
    )
    assert [built(project.folder) for _ in range(2)] == [(1, 1), (1, 0)]
    header.write_text("#define VAL 2\n")
    assert built(project.folder) == (2, 1)
    header.unlink()
    failure = project.run("build", status=1)
    assert "cfg.h" in failure.stdout
    assert "Built" not in failure.stdout
    assert "`where`" not in failure.stderr


@pytest.mark.parametrize(
    "probe",
    [
        '#define CFG "local.h"\n#if __has_include(CFG)\n#include CFG',
        '#define HAS(x) __has_include(x)\n#if HAS("local.h")',
        '#define CFG "../common/local.h"\n#if __has_include(CFG)\n#include CFG',
    ],
)
def test_a_header_that_a_macro_probes_for_counts_and_its_neighbours_do_not(tmp_path, built, probe):
    project = app(tmp_path, "nvrtc", f"{probe}\n#define VAL 2\n#else\n#define VAL 1\n#endif\n")
    assert built(project.folder) == (1, 1)
    assert built(project.write({"other.h": "", "../common/other.h": ""}).folder) == (1, 0)
    assert built(project.write({"local.h": "", "../common/local.h": ""}).folder) == (2, 1)


def test_a_linked_folder_shadows_a_later_one(tmp_path, built):
    files = {"real/config.h": "#define VAL 1\n", "defaults/lib/config.h": "#define VAL 2\n"}
    source = "#define CFG <lib/config.h>\n#include CFG\n"
    project = app(tmp_path, "nvrtc", source, {**files, "site/x": ""}, ["site", "defaults"])
    (project / "site/lib").symlink_to("../real")
    assert built(project.folder)[0] == 1


def test_an_include_that_is_never_reached_brings_no_other_file_along(tmp_path, cold_cache):
    files = {f"vendor/{number}.h": "int x;" for number in range(50)}
    project = app(tmp_path, "nvrtc", "#ifdef USER\n#include USER\n#endif\n#define VAL 1\n", files)
    sent = []
    with closing(Pool(1)) as pool:
        submit = lambda job: (sent.extend(job.snapshot.found), pool.submit(job))[1]  # noqa: E731
        spy = SimpleNamespace(size=1, submit=submit, close=lambda: None)
        build(read_recipe(project.folder), workers=spy)
    assert [os.path.basename(path) for path in sent] == ["k.cu"]


@needs_nvcc
def test_an_edited_system_header_recompiles(tmp_path, built):
    wrapper = f'#!/bin/sh\nexec g++ -isystem {tmp_path}/system "$@"\n'
    files = {"../bin/g++": wrapper, "../system/site.h": "#define VAL 1\n"}
    options = f'options = ["-ccbin={tmp_path}/bin/g++"]'
    project = app(tmp_path, "nvcc", "#include <site.h>\n", files, more=options)
    (tmp_path / "bin/g++").chmod(0o755)
    assert [built(project.folder) for _ in range(2)] == [(1, 1), (1, 0)]
    project.edit("../system/site.h", "1", "2")
    assert built(project.folder) == (2, 1)


@both_compilers
def test_the_environment_changes_no_code(tmp_path, monkeypatch, compiler):
    project = app(tmp_path, compiler, "#define VAL 1\n")
    project.edit("k.cu", "{}", "{ for (int i = 0; i < 4; ++i) (*x)[0] += i * threadIdx.x; }")
    bundles = set()
    for flags in ("-O0", ""):
        monkeypatch.setenv("PTXAS_FLAGS", flags)
        monkeypatch.setenv("KBUNDLE_CACHE", str(tmp_path / f"cache{flags}"))
        bundles.add((project / project.json("build")["bundle"]).read_bytes())
    assert len(bundles) == 1


def test_the_revision_covers_all_that_a_worker_imports():
    program = """
import importlib, pkgutil, sys, kbundle.compiler
for module in pkgutil.walk_packages(kbundle.compiler.__path__, "kbundle.compiler."):
    try:
        importlib.import_module(module.name)
    except ModuleNotFoundError as error:
        assert error.name == "triton"
print(*{name.split(".")[1] for name in sys.modules if name.startswith("kbundle.")})
"""
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert set(imported) == set(revision.PACKAGES)


@both_compilers
def test_two_headers_with_the_same_bytes_are_two_headers(tmp_path, built, compiler):
    twin = '#pragma once\n#include "own.h"\n'
    files = {"a/all.h": twin, "b/all.h": twin, "a/own.h": "", "b/own.h": "#define VAL 2\n"}
    project = app(tmp_path, compiler, '#include "a/all.h"\n#include "b/all.h"\n', files)
    assert built(project.folder)[0] == 2


@needs_nvcc
def test_a_clone_that_lacks_an_empty_include_folder_is_fresh(tmp_path):
    project = app(tmp_path, "nvcc", "#define VAL 1\n", include=["gen"], more="keep = true")
    (project / "gen").mkdir()
    assert project.json("build")["notes"] == []
    (project / "gen").rmdir()
    project.run("prune")
    assert "gen, which is not a folder" in project.json("build")["notes"][0]
