"""Every kernel of a dry run is shipped, installed or named, even in a process with no torch."""

import base64
import hashlib
import subprocess

import pytest

from kbundle.binaries import host_library
from kbundle.compiler.cuda.toolkit import find_nvcc
from kbundle.dryrun.libraries import assembly
from kbundle.model.builds import Build
from kbundle.providers.captured import provenance
from kbundle.recording.journal import Journal, of_kind, read_journals
from tests.dryrun.test_driver import python

PTX = b".version 8.0\n.target sm_90\n// .entry comment() {}\n.visible .entry fill() { ret; }\n"
LAUNCH = """
import os

module, function = c_void_p(), c_void_p()
assert {load} == 0
os.remove({path!r})
cuda.cuModuleGetFunction(byref(function), module, b"idle")
cuda.cuModuleGetFunction(byref(function), module, b"fill")
assert cuda.cuLaunchKernel(function, *[1] * 6, 0, None, None, None) == 801
"""
BY_PATH = "cuda.cuLibraryLoadFromFile(byref(module), {path!r}, None, None, 0, None, None, 0)"
FROM_MEMORY = "cuda.cuModuleLoadData(byref(module), open({path!r}, 'rb').read())"
needs_nvcc = pytest.mark.skipif(find_nvcc() is None, reason="needs nvcc")


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


def launch(scratch, load, path, content=PTX):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    program = LAUNCH.format(load=load.format(path=bytes(path)), path=str(path))
    python(program, **provenance.environment(scratch))


def journalled(scratch, kind="left"):
    return [*of_kind(kind, [*read_journals(scratch)])]


def launched_of(scratch, shipped):
    Journal(scratch).add_build(Build("nvcc", "nvcc.fill").giving("", ptx=shipped))
    provenance.conclude(scratch)
    return [(item["sha256"], item["symbol"]) for item in journalled(scratch, "launched")]


@pytest.mark.parametrize("load", [BY_PATH, FROM_MEMORY])
@pytest.mark.parametrize("padding", [0, 1, 100])
def test_a_shipped_file_is_known_however_it_is_loaded_or_padded(scratch, tmp_path, load, padding):
    launch(scratch, load, tmp_path / "a.ptx", content := PTX + bytes(padding))
    assert launched_of(scratch, content) == [(sha256(content), "fill")]
    assert not journalled(scratch)
    provenance.note_refusals(scratch)
    assert "launch a kernel without torch" in journalled(scratch, "refused")[0]["text"]


@pytest.mark.parametrize(("load", "cause"), [(BY_PATH, "/a.ptx, which"), (FROM_MEMORY, "NVRTC")])
def test_a_stale_kernel_is_named_though_a_shipped_one_has_its_symbol(
    scratch, tmp_path, load, cause
):
    launch(scratch, load, tmp_path / "a.ptx", PTX + b"// stale")
    assert not launched_of(scratch, PTX)
    assert {item["kernel"] for item in journalled(scratch)} == {"fill", "idle"}
    assert all(cause in item["cause"] for item in journalled(scratch))


@pytest.mark.parametrize("load", [BY_PATH, FROM_MEMORY])
def test_only_the_files_that_a_distribution_lists_count_as_installed(
    scratch, tmp_path, load, monkeypatch
):
    listed = base64.urlsafe_b64encode(hashlib.sha256(PTX).digest()).decode().rstrip("=")
    (tmp_path / "lib-1.dist-info").mkdir()
    (tmp_path / "lib-1.dist-info/RECORD").write_text(f"lib/a.ptx,sha256={listed},{len(PTX)}\n")
    if load == FROM_MEMORY:
        monkeypatch.syspath_prepend(tmp_path)
    launch(scratch, load, tmp_path / "lib/a.ptx")
    provenance.conclude(scratch)
    assert not journalled(scratch)
    launch(scratch, load, tmp_path / "lib/a", PTX + b"// cached")
    provenance.conclude(scratch)
    assert len(journalled(scratch)) == 2


def test_the_c_digest_is_hashlibs_on_each_side_of_a_blocks_end():
    program = "print(*(core.dry_sha256(bytes(range(n)), c_size_t(n), out) * 0 or out.value.decode()"
    start = f"core, out = CDLL({assembly.CORE!r}), create_string_buffer(65)\n"
    printed = python(f"{start}{program} for n in range(200)))")
    assert printed.split() == [sha256(bytes(range(n))) for n in range(200)]


@needs_nvcc
def test_a_library_with_nvidias_runtime_inside_is_named_with_the_flag_to_pass(scratch, tmp_path):
    (source := tmp_path / "a.cu").write_text(
        'extern "C" __global__ void fill() {}\nextern "C" void go() { fill<<<1, 1>>>(); }'
    )
    flags = "-shared", "-Xcompiler=-fPIC", "-arch=sm_90", "-o", (library := tmp_path / "a.so")
    subprocess.run([find_nvcc().path, *flags, source], check=True)
    assert host_library.kernels(library.read_bytes()) == {"fill"}
    python(f"CDLL({str(library)!r}).go()", **provenance.environment(scratch))
    provenance.conclude(scratch)
    assert [item["kernel"] for item in journalled(scratch)] == ["a.so"]
    provenance.note_refusals(scratch)
    (refusal,) = journalled(scratch, "refused")
    assert "`--cudart shared`" in refusal["text"]
    assert "--on-device" in refusal["text"]


@needs_nvcc
@pytest.mark.parametrize(
    "flags",
    [
        "-cubin -arch=sm_90",
        "-fatbin -arch=sm_90 -Xfatbin=-compress-all",
        "-fatbin -arch=compute_90 -code=compute_90",
    ],
)
def test_kernels_are_found_in_device_code_and_in_host_code_around_it(tmp_path, flags):
    (tmp_path / "a.ptx").write_bytes(PTX)
    subprocess.run([find_nvcc().path, *flags.split(), "a.ptx", "-o", "a"], cwd=tmp_path, check=True)
    image, host = (tmp_path / "a").read_bytes(), b"\x7fELF" + bytes(100)
    for whole in (PTX, image, host + image + host):
        assert host_library.kernels(whole) == {"fill"}
    assert not host_library.kernels(host + image[:-200])
