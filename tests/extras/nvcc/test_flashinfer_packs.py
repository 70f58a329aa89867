"""What a workload takes from FlashInfer's packs is shipped, and production needs neither pack.

FlashInfer itself is real. Both packs are stood in for by tiny packages in the layout that it
reads, with a real cubin and a real module. One test needs the real `flashinfer-cubin`.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

from kbundle.bundle.reader import Bundle
from tests.extras.capture.program import Program
from tests.extras.cuda_build import machine

NVCC = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
pytestmark = pytest.mark.skipif(
    not (find_spec("flashinfer") and NVCC), reason="needs FlashInfer and nvcc"
)
STRICT = "--host-code", "--on-miss", "error"
MODULE = """
struct Any { int type, padding; long long value; };
extern "C" __global__ void launched() {}
extern "C" __global__ void spare() {}
extern "C" int __tvm_ffi_run(void*, const Any*, int, Any* result) {
    launched<<<1, 1>>>();
    *result = {1, 0, 42};
    return 0;
}
"""
CUBIN_PACK = """
import pathlib
__version__ = "{release}"
def get_cubin_dir():
    return str(pathlib.Path(__file__).with_name("cubins"))
"""
MODULE_PACK = """
import pathlib, types
__version__ = "{release}+cu130"
def get_jit_cache_dir():
    return str(pathlib.Path(__file__).with_name("jit_cache"))
def get_jit_cache_providers():
    return [types.SimpleNamespace(
        provider_id="sm90a", distribution="flashinfer-jit-cache-sm90a", version=__version__,
        jit_cache_dir=get_jit_cache_dir(), cuda_architectures=["sm90a"], modules=["tiny", "unused"],
    )]
"""
MAIN = """
import hashlib, json, os, pathlib, sys
from importlib.util import find_spec

seen = {"packs": [bool(find_spec(name)) for name in ("flashinfer_cubin", "flashinfer_jit_cache")]}

import torch
from flashinfer.jit import env, gen_jit_spec
from flashinfer.jit.cubin_loader import download_file, get_cubin

torch.cuda.init()
wanted = json.loads(pathlib.Path("wanted.json").read_text())
try:
    for file, sha256 in wanted["files"].items():
        if sha256:
            assert hashlib.sha256(get_cubin(file, sha256)).hexdigest() == sha256
        else:
            (path := env.FLASHINFER_CUBIN_DIR / file).parent.mkdir(parents=True, exist_ok=True)
            download_file(os.environ["FLASHINFER_CUBINS_REPOSITORY"] + "/" + file, str(path))
        seen[file] = hashlib.sha256((env.FLASHINFER_CUBIN_DIR / file).read_bytes()).hexdigest()
finally:  # So that one run can show a failure of each kind.
    for name in wanted["modules"]:
        seen[name] = gen_jit_spec(name, []).build_and_load().run()
print(json.dumps(seen))
"""
TAKEN = "v1/gemm/used.cubin", "v1/gemm/include/meta.h", "v1/dsl/checksums.txt"
MISSING = "v1/gemm/unused.cubin"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


class App(Program):
    def wanting(self, cubins, files, modules=()):
        """A list of checksums is fetched with no checksum of its own."""
        sums = {f: None if "dsl/" in f else sha256((cubins / f).read_bytes()) for f in files}
        return self.write({"wanted.json": json.dumps({"files": sums, "modules": [*modules]})})

    def command(self, *words, status=0, base=os.environ, **env):
        """Nothing can be downloaded, except from a folder that the test names."""
        offline = {"FLASHINFER_CUBINS_REPOSITORY": "/nonexistent", "FLASHINFER_NO_DOWNLOAD": "1"}
        path = os.pathsep.join([os.path.dirname(sys.executable), base["PATH"]])
        done = subprocess.run(
            [sys.executable, "-m", "kbundle", *words],
            cwd=self.folder,
            env={**base, "PATH": path, **offline, **{name: str(v) for name, v in env.items()}},
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def in_production(self, *flags, **options):
        """With an empty home folder."""
        base = machine.environment(self / "machines", bare=True)
        home = json.loads(base[machine.VARIABLE])["folder"]
        words = "run", "app.kbundle", *flags, "--", "python", "main.py"
        return self.command(*words, base=base, HOME=home, **options)

    def shipped(self, *kinds):
        builds = Bundle(self / "app.kbundle").builds
        return {a.sha256 for build in builds for a in build.artifacts if a.kind in kinds}


@pytest.fixture(scope="module")
def packs(tmp_path_factory):
    folder, release = tmp_path_factory.mktemp("packs"), version("flashinfer-python")
    files = {
        "flashinfer_cubin/__init__.py": CUBIN_PACK.format(release=release),
        "flashinfer_cubin/cubins/v1/gemm/include/meta.h": "int meta;",
        "flashinfer_cubin/cubins/v1/gemm/unused.cubin": "never read",
        "flashinfer_cubin/cubins/v1/dsl/checksums.txt": "0 kernel.so",
        "flashinfer_jit_cache/__init__.py": MODULE_PACK.format(release=release),
        "flashinfer_jit_cache/jit_cache/tiny/tiny.cu": MODULE,
    }
    Program(folder).write(files)
    tiny = folder / "flashinfer_jit_cache/jit_cache/tiny"
    library = "-shared", "-Xcompiler=-fPIC", "-cudart=shared", "-keep", "-o", "tiny.so"
    subprocess.run([NVCC, "-arch=sm_90a", "tiny.cu", *library], cwd=tiny, check=True)
    shutil.copy(next(tiny.glob("tiny*.cubin")), cubins_of(folder) / TAKEN[0])
    (unused := tiny.with_name("unused")).mkdir()
    (unused / "unused.so").write_bytes((tiny / "tiny.so").read_bytes() + b"\0")
    return folder


def cubins_of(packs):
    return packs / "flashinfer_cubin/cubins"


def online(packs):
    return {"FLASHINFER_CUBINS_REPOSITORY": cubins_of(packs), "FLASHINFER_NO_DOWNLOAD": ""}


@pytest.fixture(scope="module")
def _shipped(packs, tmp_path_factory):
    app = App(tmp_path_factory.mktemp("app")).capture({"main.py": MAIN}, table="host_code = true")
    app.wanting(cubins_of(packs), TAKEN, ["tiny"]).command("ship", PYTHONPATH=packs)
    return app


@pytest.fixture
def app(_shipped, tmp_path):
    return App(shutil.copytree(_shipped.folder, tmp_path / "app"))


def test_only_what_the_workload_took_is_shipped(app, packs):
    library = packs / "flashinfer_jit_cache/jit_cache/tiny/tiny.so"
    assert app.shipped("library") == {sha256(library.read_bytes())}
    assert app.shipped("cubin") == {sha256((cubins_of(packs) / TAKEN[0]).read_bytes())}
    builds = Bundle(app / "app.kbundle").builds
    assert [build.kernels for build in builds if build.name == "flashinfer.tiny"] == [2]


def test_production_needs_no_pack_and_sees_both_as_installed(app, packs):
    seen = json.loads(app.in_production(*STRICT).stdout)
    files = {file: sha256((cubins_of(packs) / file).read_bytes()) for file in TAKEN}
    assert seen == {"packs": [True, True], "tiny": 42, **files}


def test_only_a_module_needs_consent_and_under_error_nothing_is_downloaded(app, packs):
    app.wanting(cubins_of(packs), [*TAKEN, MISSING], ["tiny"])
    said = app.in_production("--on-miss", "error", status=1, **online(packs)).stderr
    assert "has flashinfer.tiny, which is host code" in said
    # The program asks for this file last, so it got the others.
    assert f"lacks the file {MISSING}" in said
    assert not [*app.folder.rglob("unused.cubin")]


def test_a_missing_cubin_is_downloaded_if_a_miss_is_no_error(app, packs):
    app.wanting(cubins_of(packs), [MISSING])
    assert app.in_production(**online(packs)).stderr.count(f"lacks the file {MISSING}") == 1
    assert [*app.folder.rglob("unused.cubin")]


def test_check_fails_on_what_only_the_installed_packs_have(app, packs):
    app.wanting(cubins_of(packs), [MISSING], ["unused"])
    done = app.command("check", status=1, PYTHONPATH=packs)
    assert f"lacks the file {MISSING}" in done.stdout + done.stderr
    assert "lacks the module unused" in done.stdout + done.stderr


def test_without_host_code_a_module_is_left_out_and_earlier_downloads_ship(packs, tmp_path):
    app = App(tmp_path / "app").capture({"main.py": MAIN})
    shutil.copytree(packs / "flashinfer_jit_cache", tmp_path / "site/flashinfer_jit_cache")
    shutil.copytree(cubins_of(packs), tmp_path / "home/.cache/flashinfer/cubins")
    app.wanting(cubins_of(packs), TAKEN, ["tiny"])
    done = app.command("ship", "--json", PYTHONPATH=tmp_path / "site", HOME=tmp_path / "home")
    assert "flashinfer.tiny" in done.stdout
    assert "add `host_code = true`" in done.stdout
    assert (len(app.shipped("cubin")), len(app.shipped("library"))) == (1, 0)


@pytest.mark.skipif(not find_spec("flashinfer_cubin"), reason="needs flashinfer-cubin")
def test_a_few_files_of_the_real_pack_ship_and_are_served(tmp_path):
    cubins = Path(find_spec("flashinfer_cubin").origin).with_name("cubins")
    folder = next(cubins.glob("*/fmha/trtllm-gen"))
    paths = [*sorted(folder.glob("*.cubin"))[:3], folder / "checksums.txt"]
    files = {str(path.relative_to(cubins)): sha256(path.read_bytes()) for path in paths}
    app = App(tmp_path / "app").capture({"main.py": MAIN}, devices=["b200"])
    app.wanting(cubins, files).command("ship")
    assert app.shipped("cubin", "file") == {*files.values()}
    assert files.items() <= json.loads(app.in_production("--on-miss", "error").stdout).items()
