"""Other libcudas than the double, each in a process of its own and with no device.

`make test-libcuda` names a folder with NVIDIA's own in KBUNDLE_TEST_LIBCUDA.
"""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.double import environment
from tests.project import ROOT

RESOLVING = """
import json
from cuda.bindings import driver as cu
from kbundle.runtime.devices.driver.api import RAW_ENTRY_POINTS, raw

cu.cuDriverGetVersion()
try:
    from cuda.bindings._internal.driver import _inspect_function_pointers
except ImportError:
    from cuda.bindings._bindings.cydriver import _inspect_function_pointers
found = {name[2:] for name, address in _inspect_function_pointers().items() if address}
print(json.dumps([sorted(found), [name for name in RAW_ENTRY_POINTS if not raw(name, None)]]))
"""
ALLOCATING = """
import kbundle
try:
    kbundle.empty(1)
except kbundle.Error as error:
    print(type(error).__name__, error)
"""


def python(folder, *words):
    hidden = {"LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, *map(str, words)], env=os.environ | hidden, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def nvidias():
    if not (folder := os.environ.get("KBUNDLE_TEST_LIBCUDA")):
        pytest.skip("runs under `make test-libcuda`")
    assert os.path.exists(f"{folder}/libcuda.so.1")
    return folder


def test_every_entry_point_that_kbundle_uses_resolves(nvidias):
    sources = (ROOT / "kbundle/runtime/devices/driver").glob("*.py")
    used = {
        name for path in sources for name in re.findall(r"\bcu\.(cu[A-Z]\w+)", path.read_text())
    }
    assert {"cuLaunchKernelEx", "cuLibraryGetManaged"} < used
    found, unresolved = json.loads(python(nvidias, "-c", RESOLVING))
    plain = {re.sub(r"_v\d+$|WithFlags$", "", name) for name in found}
    assert (used - plain, unresolved) == (set(), [])


def test_driver_with_no_device_says_so(nvidias):
    assert re.fullmatch(
        r"NoDriverError The NVIDIA driver offers no GPU: cuInit failed with CUDA_ERROR_NO_DEVICE: "
        r"no CUDA-capable device is detected\. Check `nvidia-smi` .*dry_run.*\n",
        python(nvidias, "-c", ALLOCATING),
    )


def test_doctor_gives_the_drivers_version_and_its_problem(nvidias):
    report = json.loads(python(nvidias, "-m", "kbundle", "doctor", "--json"))
    assert re.fullmatch(r"CUDA 1\d\.\d", report["driver"])
    assert "offers no GPU" in report["driver_problem"]


def test_recipe_ships_beside_a_driver_with_no_device(nvidias, tmp_path, cold_cache):
    python(nvidias, "-m", "kbundle", "init", tmp_path / "demo")
    python(nvidias, "-m", "kbundle", "ship", tmp_path / "demo")
    assert (tmp_path / "demo/quickstart.kbundle").exists()


@pytest.mark.parametrize(
    "exports", [["cuDriverGetVersion"], ["cuDriverGetVersion", "cuGetProcAddress_v2"]]
)
@pytest.mark.parametrize(("status", "cause"), [(34, "toolkit's stub"), (999, "returned 999")])
def test_library_that_answers_nothing_is_not_taken_for_an_old_driver(
    tmp_path, exports, status, cause
):
    source = "".join(f"int {name}() {{ return {status}; }}\n" for name in exports)
    build = ["cc", "-shared", "-xc", "-", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1"]
    subprocess.run(build, input=source, text=True, cwd=tmp_path, check=True)
    assert re.match(f"NoDriverError .*{cause}", python(tmp_path, "-c", ALLOCATING))


def test_asking_for_the_gpu_tests_with_no_gpu_fails():
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-p", "no:cacheprovider", __file__]
    hidden = os.environ | environment([])
    done = subprocess.run(command, cwd=ROOT, env=hidden, capture_output=True, text=True)
    assert done.returncode == 1
    assert "needs an NVIDIA GPU" in done.stdout + done.stderr
