"""What a program builds with nvcc is served with no tools, and is never stale."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from kbundle.bundle.reader import Bundle
from kbundle.bundle.writer import Contents, write_bundle
from tests.toolkit.conftest import CUBIN

pytestmark = pytest.mark.nvcc
TRUSTED = "--host-code"


def test_the_cubin_is_nvccs_own_in_another_folder_with_no_tools(cubin):
    assert cubin.served().stdout == cubin.served().stdout == cubin.stock()


def test_a_library_is_served_whole_and_only_with_consent(library):
    (file,) = library.json("extract", "app.kbundle", "out")["files"]
    digest = hashlib.sha256((library / file).read_bytes()).hexdigest()
    assert library.served(TRUSTED).stdout.strip() == digest
    assert str(library / "include/factor.h") in (library / "home/.cache/jit/a.o.d").read_text()
    assert "host code.\nIf you trust the bundle" in library.served(status=1).stderr
    (listed,) = library.json("inspect", "app.kbundle")["builds"]
    assert (listed["name"], listed["kinds"], listed["kernels"]) == ("nvcc.module", ["library"], 2)
    library.run("inspect", "app.kbundle", "--html", "page.html")
    assert "<td>nvcc.module</td><td>library</td>" in (library / "page.html").read_text()


@pytest.mark.parametrize(
    ("files", "variables", "named"),
    [
        ({"scale.cu": "// nothing"}, {}, "the source scale.cu differs"),
        ({"host.cpp": "int answer;"}, {}, "the source host.cpp differs"),
        ({"host.h": "#define ANSWER 43\n"}, {}, "/moved/host.h differs"),
        ({"include/factor.h": "#define FACTOR 3\n"}, {}, "/include/factor.h differs"),
        ({"patches/factor.h": "#define FACTOR 3\n"}, {}, "/patches/factor.h is new"),
        ({"patches/sys/cdefs.h": ""}, {}, "/patches/sys/cdefs.h is new"),
        ({}, {"FLAGS": "-DX=1"}, "the flag -DX differs (shipped absent, now 1)"),
        ({}, {"NVCC_APPEND_FLAGS": "-G"}, "NVCC_APPEND_FLAGS differs (shipped absent, now -G)"),
        ({}, {"PTXAS_FLAGS": "-O0"}, "PTXAS_FLAGS differs (shipped unset, now -O0)"),
    ],
)
def test_any_change_to_what_the_build_read_is_a_miss_that_names_it(
    library, files, variables, named
):
    library.served(TRUSTED)
    assert named in library.write(files).served(TRUSTED, status=1, **variables).stderr


def test_an_edit_that_keeps_a_files_size_and_time_is_a_miss(library):
    library.served(TRUSTED)
    before = (header := library / "host.h").stat()
    library.edit("host.h", "42", "43")
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "host.h differs" in library.served(TRUSTED, status=1).stderr


def test_a_file_that_the_build_never_tried_changes_nothing(library):
    library.write({"patches/sys/other.h": "", "include/other.h": ""}).served(TRUSTED)


def test_another_target_is_a_miss_that_the_real_nvcc_builds_after_a_warning(cubin, monkeypatch):
    monkeypatch.setenv("TARGET", "sm_80")
    done = cubin.served(on_miss="compile", tools=True)
    assert "the target differs (shipped sm_90, now sm_80)" in done.stderr
    assert done.stdout == cubin.stock()
    assert "nvcc: not found" in cubin.served(on_miss="compile", status=1).stderr


def test_builds_have_a_part_in_what_ship_saves_and_in_what_run_counts(cubin):
    def counted(**how):
        cubin.served("--stats-json", path := cubin / "stats.json", **how)
        return json.loads(path.read_text())["jits"]["nvcc"]

    (saving,) = cubin.report["prune"]["savings"]
    assert (saving["jit"], saving["compiles"], saving["seconds"] > 0) == ("nvcc", 1, True)
    hit, miss = counted(), counted(on_miss="compile", tools=True, TARGET="sm_80")
    assert (hit["hits"], hit["misses"], hit["compiling_seconds"]) == (1, 0, 0)
    assert (miss["hits"], miss["misses"], miss["compiling_seconds"] > 0) == (0, 1, True)


@pytest.mark.skipif(not shutil.which("ninja"), reason="needs ninja")
def test_the_real_ninja_never_takes_a_served_library_for_its_own(library):
    def built(**variables):
        return library.served(TRUSTED, on_miss="compile", tools=True, **variables)

    first = built(FLAGS="-DFACTOR=2")
    # The program hides ninja's output, so the warning has gone to the program's own stream.
    assert "kbundle: warning[kernel-compiled]: nvcc compiles instead" in first.stderr
    shipped = built().stdout
    assert built(FLAGS="-DFACTOR=2").stdout != shipped


def test_a_header_that_is_reached_through_an_outer_folder_is_held_there_too(jit):
    main = """
        import jit, os, subprocess
        source, output = jit.HERE / "outer.cu", os.path.expanduser("~/outer.cubin")
        inner = os.environ.get("INNER", jit.HERE / "include")
        subprocess.run(["nvcc", "-cubin", f"-I{inner}", source, "-o", output], check=True)
    """
    jit.program(main).write({"outer.cu": '#include "include/factor.h"', "home/x": ""}).run("ship")
    shutil.copytree(jit / "include", jit / "unedited")
    jit.served(INNER=str(jit / "unedited"))
    jit.edit("include/factor.h", "2", "3")
    assert "factor.h differs" in jit.served(status=1, INNER=str(jit / "unedited")).stderr


def test_ptx_fatbins_the_compilers_log_and_its_answers_are_served_too(jit):
    main = """
        import jit, subprocess
        for kind in ("ptx", "fatbin"):
            print(jit.compiled('extern "C" __global__ void k() { int unused; }', kind))
        for question in ("--version", "--list-gpu-code"):
            print(subprocess.check_output(["nvcc", question]))
    """
    jit.program(main).run("ship")
    assert (done := jit.served()).stdout == jit.stock()
    assert done.stderr.count('variable "unused" was declared') == 2


def test_the_native_architecture_is_that_of_the_recipes_device(jit):
    jit.program(CUBIN, workload='env = { TARGET = "native" }').run("ship")
    assert jit.served(TARGET="sm_90").stdout == jit.stock()


@pytest.mark.parametrize(
    ("need", "said"),
    [
        ({"glibc": "9.1"}, "glibc is too old (needs 9.1"),
        ({"libstdc++": "GLIBCXX_9.1"}, "libstdc++ is too old (needs GLIBCXX_9.1)"),
        ({"the processor": "other"}, "the processor differs (shipped other"),
    ],
)
def test_a_library_that_cannot_load_here_is_a_miss_and_doctor_says_so(library, need, said):
    old = Bundle((library / "app.kbundle").read_bytes())
    assert all("glibc" in build.environment for build in old.builds if build.files)
    builds = [replace(b, environment=need) if b.files else b for b in old.builds]
    with (library / "app.kbundle").open("wb") as file:
        write_bundle(file, Contents("app", True, capture=old.capture, builds=builds))
    assert said in library.served(TRUSTED, status=1).stderr
    assert said in library.fails("doctor", "app.kbundle")


def test_only_a_bundle_that_serves_builds_changes_the_environment(cubin):
    cubin.write({"main.py": "import json, os\nprint(json.dumps({**os.environ}))"})
    served = json.loads(cubin.served().stdout)
    assert served["PATH"] == f"{served['CUDA_HOME']}/first:/nonexistent"
    other = json.loads(cubin.served("--only", "mylib.*").stdout)
    assert (other["PATH"], other.get("CUDA_HOME")) == ("/nonexistent", os.environ.get("CUDA_HOME"))


def test_serve_covers_the_builds_that_follow_it_even_with_a_read_only_home(cubin):
    expected = cubin.stock()
    cubin.write({"main.py": f"import kbundle\nkbundle.serve('app.kbundle')\n{CUBIN}"})
    bare = {"KBUNDLE_NVCC": "", "PATH": "/nonexistent", "KBUNDLE_CACHE": "/proc/nonexistent"}
    variables = {**os.environ, **bare, "TMPDIR": str(cubin.folder)}
    said = subprocess.check_output([sys.executable, "main.py"], cwd=cubin.folder, env=variables)
    assert said.decode() == expected


def test_a_damaged_shelf_is_unpacked_again(cubin):
    expected = cubin.served().stdout
    for path in (entries := [*(cubin / "home/kbundle/entries").glob("*/*/[!.]*")]):
        path.write_bytes(path.read_bytes()[:-1])
    assert entries
    assert cubin.served().stdout == expected
