"""nvcc's builds in `replay`, `prune`, `check`, `why` and `diff`."""

import os
from pathlib import Path

import pytest

from kbundle.toolkit import finding
from tests.toolkit.conftest import CUBIN, LIBRARY

pytestmark = pytest.mark.nvcc
TRUSTED = "--host-code"


def test_a_build_is_compiled_once_for_every_device_and_every_ship(jit, cold_cache):
    jit.program(CUBIN).edit("kbundle.toml", '["h100"]', '["h100", "h100-pcie"]')
    first, again = jit.json("ship"), jit.json("ship")
    assert (first["replay"]["compiled"], again["replay"]["compiled"]) == (1, 0)
    assert (again["prune"]["builds"], again["check"]["builds"]) == (1, 2)
    jit.edit("include/factor.h", "2", "3")
    assert jit.json("ship")["replay"]["compiled"] == 1
    assert jit.served().stdout == jit.stock()


@pytest.mark.parametrize("flags", [(), (TRUSTED,)])
def test_check_fails_on_a_changed_header_and_diff_names_it(library, flags):
    assert not library.json("check", *flags)["notes"]
    library.edit("host.h", "42", "43")
    (miss,) = library.json("check", *flags, status=1)["misses"]
    assert (miss["kernel"], miss["file"]) == ("nvcc.module", "scale.cu")
    assert "host.h differs" in miss["cause"]
    os.link(library / "app.kbundle", library / "old.kbundle")
    library.run("ship")
    report = library.json("diff", "old.kbundle", "app.kbundle")
    assert [change["name"] for change in report["builds"]] == ["nvcc.module"]
    assert [change["difference"] for change in report["inputs"]] == ["the file host.h differs"]


def test_check_needs_no_tools_for_what_the_bundle_has(library, monkeypatch):
    monkeypatch.setenv("KBUNDLE_NVCC", "")
    assert library.json("check", TRUSTED)["builds"] == 1
    assert "Pass --host-code to check it" in library.run("check", status=1).output


def test_why_tells_the_builds_of_one_name_apart(jit):
    jit.program(f"{CUBIN}jit.compiled((jit.HERE / 'scale.cu').read_text(), target='sm_80')")
    jit.run("ship")
    first, second = jit.json("why", "app.kbundle", "scale")["builds"]
    assert {first["device"], second["device"]} == {"sm_80", "sm_90"}
    assert "the target differs" in second["difference"]


def test_a_library_is_named_and_left_to_the_real_tools_without_host_code(jit):
    report = jit.program(CUBIN + LIBRARY).json("ship")
    (left,) = report["replay"]["uncaptured"]
    assert left["kernel"] == "nvcc.module"
    assert "`host_code = true`" in left["cause"]
    assert "fails without ninja" in report["check"]["notes"][0]
    assert "kbundle" not in jit.served(tools=True).stderr


def test_a_build_for_this_machines_cpu_is_refused_until_it_is_skipped(jit):
    native = 'env = { FLAGS = "-Xcompiler=-march=native" }'
    jit.program(CUBIN + LIBRARY, "host_code = true", native)
    assert "nvcc.module: it is built with -march=native" in jit.fails("ship")
    jit.edit("kbundle.toml", "host_code = true", 'host_code = true\nskip = ["nvcc.mod*"]')
    assert "`skip` leaves nvcc.module" in jit.json("ship")["replay"]["notes"][0]
    jit.served(TRUSTED, tools=True, FLAGS="-Xcompiler=-march=native")


def test_a_build_that_fails_or_cannot_be_followed_is_named_and_is_no_miss(jit):
    probes = """
import contextlib, subprocess
with contextlib.suppress(subprocess.CalledProcessError):
    jit.compiled("__global__ void probe() { missing(); }")
subprocess.run(["nvcc", "-E", jit.HERE / "host.cpp"], capture_output=True)
"""
    left = jit.program(CUBIN + probes).json("ship")["replay"]["uncaptured"]
    causes = {item["kernel"]: item["cause"] for item in left}
    assert 'identifier "missing" is undefined' in causes.pop("nvcc.probe")
    assert [*causes.values()] == ["nvcc is given -E."]
    assert "kbundle" not in jit.served().stderr


def test_a_probe_that_fails_excuses_no_other_build_of_its_name(jit):
    probe = (
        "import jit\ntry: jit.compiled('__global__ void scale();', target='sm_999')\nexcept: pass\n"
    )
    jit.program(probe + CUBIN).run("ship")
    jit.edit("include/factor.h", "2", "3")
    assert "factor.h differs" in jit.served(tools=True, status=1).stderr


@pytest.mark.parametrize("fixture", ["cubin", "library"])
def test_a_miss_log_adds_the_build_on_a_machine_without_its_sources(request, fixture, tmp_path):
    project = request.getfixturevalue(fixture)
    production = project.copy(tmp_path / "production")
    production.write({"patches/factor.h": '#include "deep/3.h"', "patches/deep/3.h": "int FACTOR;"})
    production.edit("patches/deep/3.h", "int FACTOR;", "#define FACTOR 3")
    production.served(TRUSTED, status=1, KBUNDLE_MISS_LOG=str(project / "misses.jsonl"))
    project.json("prune", "--trace", "misses.jsonl")
    os.replace(project / "app.kbundle", production / "app.kbundle")
    served = production.served(TRUSTED).stdout
    assert fixture == "library" or served == production.stock()


ONE_AT_A_TIME = """
import os, pathlib, subprocess
for number in range(4):
    (folder := pathlib.Path(os.environ.get("{variable}", "home"), str(number))).mkdir(parents=True)
    (folder / "k.cu").write_text(f'extern "C" __global__ void k{{number}}() {{{{}}}}')
    subprocess.check_call(["nvcc", "-cubin", "k.cu", "-o", folder.absolute() / "k"], cwd=folder)
    print(b"placeholder" in (folder / "k").read_bytes(), file=open("given.log", "a"))
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize("variable", ["DG_JIT_CACHE_DIR", "UNKNOWN_CACHE"])
def test_a_placeholder_goes_only_to_a_scratch_cache_and_is_never_shipped(jit, cold_cache, variable):
    jit.program(ONE_AT_A_TIME.format(variable=variable), workload='writes = ["given.log"]')
    report, is_known = jit.json("replay"), variable.startswith("DG")
    scouted = ["False", "True", "True", "True"] if is_known else []
    assert (jit / "given.log").read_text().split() == [*scouted, *["False"] * 4]
    assert (report["builds"], report["compiled"]) == (4, 4)
    jit.run("build")
    jit.run("prune")
    files = jit.json("extract", "app.kbundle", "out")["files"]
    assert [b"placeholder" in (jit / file).read_bytes() for file in files] == [False] * 4


def wheels(monkeypatch, folder, **releases):
    """A Python that has these of NVIDIA's wheels, on a machine with no toolkit."""
    (nvcc := folder / "nvidia/cu13/bin/nvcc").parent.mkdir(parents=True)
    nvcc.touch(0o755)
    nvcc.with_suffix(".profile").touch()
    monkeypatch.setattr("sys.path", [str(folder)])
    monkeypatch.setattr(finding, "real_program", lambda path: path == str(nvcc) and path)
    monkeypatch.setattr(finding, "installed_version", lambda n: releases.get(n[7:], "13.0.1"))
    return nvcc


def test_wheels_make_a_toolkit_only_if_their_releases_agree(monkeypatch, tmp_path):
    nvcc = wheels(monkeypatch, tmp_path / "a")
    (library := nvcc.parents[1] / "lib/libcudart.so.13").parent.mkdir()
    library.touch()
    assert Path(finding.Tools.find({}).links()["lib64/libcudart.so"]) == library
    wheels(monkeypatch, tmp_path / "b", nvvm="13.5.79")
    assert finding.Tools.find({}).nvcc is None
    assert "nvidia-nvvm is 13.5.79. Run `pip install" in finding.why_no_toolkit()


def test_a_workload_that_lacks_nvcc_is_told_what_to_install(jit, monkeypatch):
    monkeypatch.setenv("KBUNDLE_NVCC", "")
    jit.program(CUBIN, workload='env = { PATH = "/nonexistent" }')
    assert finding.why_no_toolkit() in jit.fails("ship")
