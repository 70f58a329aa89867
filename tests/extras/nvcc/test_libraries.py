"""What real libraries build with nvcc is shipped past their warm caches, and served with no tools.

The tests share one program, one stock run of it and one `ship`.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

from kbundle.toolkit.finding import Tools
from tests.extras.capture.program import Program
from tests.extras.cuda_build import machine

TOOLKIT = Tools.find(os.environ).root
PACKAGES = "deep_gemm", "flashinfer", "sglang", "torch", "tvm_ffi"
pytestmark = pytest.mark.skipif(
    not (TOOLKIT and all(map(find_spec, PACKAGES))), reason="needs SGLang and nvcc"
)
PROGRAM = Path(__file__).with_name("program")
SERVE = "-m", "kbundle", "run", "--host-code", "--on-miss", "error"
KERNELS = {
    "nvcc.quantization": "PackBitsKernel",
    "nvcc.sm90_fp8_gemm_1d2d_impl": "sm90_fp8_gemm_1d2d_impl",
    "nvcc.sgl_kernel_jit_add_constant_7": "add_constant",
    "nvcc.an_operator": "7of_load",
    "nvcc.a_module": "of_load_inline",
    "nvcc.a_function": "of_tvm_ffi",
}
"""By the name of each build, part of the name of a kernel in it that the program launches."""


class Production:
    """Another environment with the same packages, on a machine that has no build tools."""

    def __init__(self, folder, app):
        self.folder, self.app = folder, shutil.copytree(app.folder, folder / "app")
        venv.create(folder, symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            # Libraries resolve symbolic links to find their headers, so those would move nothing.
            if entry.name not in (*PACKAGES, f"torch-{version('torch')}.dist-info"):
                (self.packages / entry.name).symlink_to(entry)
            elif subprocess.run(["cp", "-al", entry, self.packages]).returncode:
                shutil.copytree(entry, self.packages / entry.name, dirs_exist_ok=True)
        for tool in ("which", "ldd"):
            (folder / "bin" / tool).symlink_to(shutil.which(tool))
        # The machine's own CUDA libraries are compiled into this cache, and nothing else stays.
        self.cache = folder / "cache"
        building = on_machine(folder) | {"KBUNDLE_CACHE": str(self.cache)}
        run([folder / "bin/python", "-c", "import torch"], self.app, building)

    def python(self, *words, status=0):
        """With an empty home folder. Gives what it wrote, and what it launched."""
        for name in ("entries", "toolkits"):
            shutil.rmtree(self.cache / name, ignore_errors=True)
        variables = on_machine(self.folder)
        home = json.loads(variables[machine.VARIABLE])["folder"]
        smi = os.path.dirname(shutil.which("nvidia-smi", path=variables["PATH"]))
        variables |= {"HOME": home, "KBUNDLE_CACHE": str(self.cache), "KBUNDLE_NVCC": ""}
        variables["PATH"] = f"{self.folder}/bin:{smi}"
        for name in ("CUDA_HOME", "CUDA_PATH", "CC", "CXX"):
            variables.pop(name, None)
        said = run(["python", *words], self.app, variables, status)
        return said, machine.launches(variables)

    def served(self, *parts, status=0):
        return self.python(*SERVE, "app.kbundle", "--", "python", "main.py", *parts, status=status)


def on_machine(folder):
    return machine.environment(folder / "machines") | {"FLASHINFER_NO_DOWNLOAD": "1"}


def run(command, folder, variables, status=0):
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout if status == 0 else done.stdout + done.stderr


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    """The stock run comes first, and leaves the libraries' caches warm."""
    folder = tmp_path_factory.mktemp("shipping")
    app = Program(shutil.copytree(PROGRAM, folder / "app")).capture({}, table="host_code = true")
    home = {"HOME": str(folder / "home"), "FLASHINFER_NO_DOWNLOAD": "1"}
    stock = on_machine(folder) | home | {"CUDA_HOME": TOOLKIT}
    stock["LIBRARY_PATH"] = stock["LD_LIBRARY_PATH"]
    run(["python", "main.py"], app.folder, stock)
    app.launches = machine.launches(stock)
    assert len([*(folder / "home").rglob("*.so")]) >= 5
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    shipping = os.environ | home | {"PATH": path}
    app.report = json.loads(run(["kbundle", "ship", "--json"], app.folder, shipping))
    return app


@pytest.fixture(scope="module")
def production(app, tmp_path_factory):
    return Production(tmp_path_factory.mktemp("production"), app)


@pytest.fixture
def edit(production):
    """Edits a file of production's packages, until the test ends."""
    edits = []

    def edit(name, old, new):
        edits.append((path := production.packages / name, path.read_text()))
        assert old in edits[-1][1]
        replace(path, edits[-1][1].replace(old, new))

    yield edit
    for path, text in edits:
        replace(path, text)


def replace(path, text):
    """Writing in place would change the real package, whose inode this is."""
    path.unlink()
    path.write_text(text)


def test_warm_caches_hide_no_build_and_inspect_counts_the_launched_kernels(app):
    assert app.report["replay"]["uncaptured"] == []
    builds = {build["name"]: build for build in app.json("inspect", "app.kbundle")["builds"]}
    launched = {name: builds[name]["launched"] for name in KERNELS}
    assert launched == dict.fromkeys(KERNELS, 1) | {"nvcc.sm90_fp8_gemm_1d2d_impl": 2}
    assert builds["nvcc.an_operator"]["kernels"] == 2


def test_production_launches_stocks_machine_code_with_no_tools(app, production):
    _, launches = production.served()
    assert launches == app.launches
    assert all(any(part in launch.name for launch in launches) for part in KERNELS.values())


def test_serve_covers_extensions_after_torch_has_looked_for_a_toolkit(app, production):
    main = """if True:
        import kbundle, main, torch.utils.cpp_extension
        kbundle.serve("app.kbundle", host_code=True, on_miss="error")
        main.load_inline()
    """
    _, launches = production.python("-c", main)
    assert launches == [launch for launch in app.launches if "of_load_inline" in launch.name]


def test_an_edit_to_an_installed_header_is_a_miss_that_names_it(production, edit):
    edit(header := "tvm_ffi/include/tvm/ffi/error.h", "#define", "#define ")
    said, launches = production.served("tvm_ffi", status=1)
    assert f"nvcc.a_function: {production.packages / header} differs" in said
    assert not launches


def test_another_torch_is_a_miss_and_doctor_says_so(production, edit):
    shipped = version("torch").partition("+")[0]
    edit("torch/version.py", shipped, f"{shipped}.post1")
    metadata = f"torch-{version('torch')}.dist-info/METADATA"
    edit(metadata, f"\nVersion: {shipped}", f"\nVersion: {shipped}.post1")
    cause = f"torch differs (shipped {shipped}, now {shipped}.post1)"
    assert cause in production.served("load", status=1)[0]
    assert cause in production.python("-m", "kbundle", "doctor", "app.kbundle", status=1)[0]
