import hashlib
import importlib.resources
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import kbundle
from kbundle.bundle.format import MAGIC
from kbundle.bundle.reader import Bundle
from tests.double import environment
from tests.runtime.probes import compiled


def test_load_takes_a_path_or_bytes_and_calls_no_driver(pruned, double):
    sources = [pruned, str(pruned), pruned.read_bytes(), memoryview(pruned.read_bytes())]
    amplifiers = [kbundle.load(source)["amplify"] for source in sources]
    assert not double.calls
    for amplify in amplifiers:
        amplify(None)
    assert double.loaded == [compiled(pruned, "amplify", OFFSET=0)[0]] * 4


@pytest.mark.parametrize("zipped", [False, True])
def test_load_takes_a_packages_resource(pruned, double, tmp_path, monkeypatch, zipped):
    package = f"zipped_{zipped}"
    with zipfile.ZipFile(tmp_path / "app.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(f"{package}/__init__.py", "")
        archive.write(pruned, f"{package}/probes.kbundle")
        archive.extractall(tmp_path / "app")
    monkeypatch.syspath_prepend(tmp_path / ("app.zip" if zipped else "app"))
    files = importlib.resources.files(package)
    assert isinstance(files, Path) != zipped
    kbundle.load(files / "probes.kbundle")["amplify"](None)
    assert len(double.launches) == 1
    with pytest.raises(kbundle.BundleError, match="cannot open"):
        kbundle.load(files / "other.kbundle")


def test_a_damaged_archive_is_a_damaged_bundle(pruned, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "app.zip", "w") as archive:
        archive.write(pruned, "probes.kbundle")
    path.write_bytes(path.read_bytes().replace(MAGIC, bytes(len(MAGIC))))
    with pytest.raises(kbundle.BundleDamagedError, match="CRC"):
        kbundle.load(zipfile.Path(path, "probes.kbundle"))


def test_a_pin_admits_that_file_alone(pruned, everything):
    pin = hashlib.sha256(pruned.read_bytes()).hexdigest()
    for source in (pruned, pruned.read_bytes()):
        assert "scale" in kbundle.load(source, sha256=pin.upper()).names
    with pytest.raises(kbundle.BundleDamagedError, match=f"not the bundle that was pinned.*{pin}"):
        kbundle.load(everything, sha256=pin)
    for malformed in ("", pin[:8], bytes.fromhex(pin)):
        with pytest.raises(kbundle.UsageError, match="64 hex digits"):
            kbundle.load(pruned, sha256=malformed)


def test_a_library_outlives_the_replacement_of_its_file(pruned, everything, tmp_path, double):
    for name, source in [("live", pruned), ("next", everything)]:
        (tmp_path / name).write_bytes(source.read_bytes())
    kernels = kbundle.load(tmp_path / "live")
    (tmp_path / "next").replace(tmp_path / "live")
    kernels["dependent"](1)
    assert double.loaded == [compiled(pruned, "dependent")[0]]


def test_what_is_no_bundle_gets_a_named_error(pruned, tmp_path, double):
    data = pruned.read_bytes()
    newer = data[: len(MAGIC)] + b"\x63" + data[len(MAGIC) + 1 :]
    for source, error in [
        (tmp_path / "absent", kbundle.BundleError),
        (tmp_path, kbundle.BundleError),
        (b"", kbundle.NotABundleError),
        (b"\x7fELF" + data, kbundle.NotABundleError),
        (data[:-1], kbundle.BundleDamagedError),
        (newer, kbundle.BundleVersionError),
        (None, kbundle.UsageError),
    ]:
        with pytest.raises(error):
            kbundle.load(source)
    assert not double.calls


def test_no_byte_of_a_damaged_module_reaches_the_driver(pruned, double):
    bundle, data = Bundle(pruned), bytearray(pruned.read_bytes())
    (variant,) = bundle.variants("boxed")
    part = bundle.parts()[variant.module]
    data[part.offset + part.stored // 2] ^= 1
    kernels = kbundle.load(data)
    with pytest.raises(kbundle.BundleDamagedError, match="checksum"):
        kernels["boxed"](0, bytes(16))
    assert double.calls["cuLibraryLoadData"] == 0


PRODUCTION = """
import json, os, sys
writes = []
def audit(event, args):
    opened = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and args[0] != os.devnull
    if opened or event in ("os.mkdir", "os.rename"):
        writes.append(f"{event} {args[0]}")
sys.addaudithook(audit)

import kbundle
kernels = kbundle.load(sys.argv[1])
after_load = sorted(sys.modules)
x = kbundle.empty(8)
kernels["scale"](x, 2.0, 8)
kbundle.graph([kernels["scale"].prepare(x, 2.0, 8)])()
maps = open("/proc/self/maps").read()
print(json.dumps([after_load, sorted(sys.modules), writes, maps, kernels.stats.loads]))
"""


def test_production_needs_no_compiler_no_home_no_writing_and_no_heavy_import(pruned, tmp_path):
    bare = {**environment(), "HOME": str(tmp_path / "absent"), "PATH": ""}
    command = [sys.executable, "-B", "-c", PRODUCTION, pruned]
    output = subprocess.check_output(command, env=bare, cwd=tmp_path)
    after_load, modules, writes, maps, loads = json.loads(output)
    assert (loads, writes, os.listdir(tmp_path)) == (1, [], [])
    assert not [name for name in after_load if name.startswith("cuda.bindings")]
    heavy = ["click", "rich", "numpy", "torch", "cuda.core", "cuda.bindings.nvrtc", "elftools"]
    heavy += [f"kbundle.{stage}" for stage in ("compiler", "tuning", "pipeline", "cli")]
    assert not set(heavy) & set(modules)
    assert "libcuda" in maps
    assert "nvrtc.so" not in maps


def test_every_public_name_exists_and_every_error_is_a_kbundle_error():
    public = {name: getattr(kbundle, name) for name in kbundle.__all__}
    errors = [value for name, value in public.items() if name.endswith("Error")]
    assert errors
    assert all(issubclass(error, kbundle.Error) for error in errors)
