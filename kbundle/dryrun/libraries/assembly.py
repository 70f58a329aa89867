"""Builds the stand-in libraries from the headers of the installed libraries that they replace."""

import glob
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kbundle.dryrun.building import CannotBuild, built, cc, link
from kbundle.dryrun.libraries.entry_points import Policy, definitions, prototypes

DRIVER, CORE = "libcuda.so.1", "libkbundle-dry.so"
_SOURCES = Path(__file__).with_name("c")
_WRITERS = [Path(__file__), Path(__file__).with_name("entry_points.py")]
_REPLACED_HEADERS = (
    "crt/host_config.h",
    "crt/host_defines.h",
    "cuda_bf16.h",
    "cuda_fp16.h",
    "cuda_fp8.h",
)
"""Headers that NVIDIA's headers include, and that are in other packages or depend on those."""
_SETTINGS = (
    r"(Func|Kernel|MemPool|Device|Ctx)Set(GraphMemAttribute|Attribute\w*|CacheConfig|Limit|Access)"
)
_WAITS = r"(Stream|Event|Ctx)(Query|Synchronize)(_v2)?"
_GRAPHS = r"Graph(Exec)?Destroy|GraphUpload|GraphRetainUserObject|UserObjectRelease"
_DRIVER_POLICY = Policy(
    801,
    harmless=rf"cu({_SETTINGS}|{_WAITS}|{_GRAPHS}|FuncLoad|(Module|Library)Unload"
    r"|LogsUnregisterCallback|DevicePrimaryCtxRelease_v2|MemSetAccess"
    r"|Ctx(En|Dis)ablePeerAccess|StreamWaitValue(32|64)_v2)",
    writing=r"cuMem(cpyDtoD|setD\d+)(Async)?(_v2)?",
)


class _Library(NamedTuple):
    header: str
    policy: Policy


_LIBRARIES = {
    "cudart": _Library(
        "cuda_runtime_api.h",
        Policy(
            801,
            harmless=rf"cuda({_SETTINGS}|{_WAITS}|{_GRAPHS}|PeekAtLastError|Profiler(Start|Stop)"
            r"|Device(En|Dis)ablePeerAccess|MemPrefetchAsync\w*|MemAdvise\w*|MemPoolTrimTo)"
            r"|__cuda(RegisterFatBinaryEnd|UnregisterFatBinary|Register(Host)?Var)",
            writing=r"cudaMem(set(2D)?|cpyPeer)(Async)?",
        ),
    ),
    "cublasLt": _Library("cublasLt.h", Policy(15, computes=True)),
    "cublas": _Library("cublas_v2.h", Policy(15, computes=True)),
    "cudnn": _Library("cudnn.h", Policy(3000, computes=True)),
    "cufft": _Library("cufftXt.h", Policy(16, computes=True)),
    "cusparse": _Library("cusparse.h", Policy(10, computes=True)),
    "cusolver": _Library("cusolverDn.h", Policy(9, computes=True)),
    "cupti": _Library("cupti_result.h", Policy(15, optional=True)),
    "nccl": _Library(
        "nccl.h",
        Policy(5, harmless="nccl(Comm(Abort|(Window)?Deregister|Destroy|Finalize)|RedOpDestroy)"),
    ),
}
"""The libraries that get a stand-in, in the order that they are loaded."""


def driver() -> Path:
    """Return a folder that holds the stand-in for libcuda. Raises CannotBuild."""
    from cuda.pathfinder import find_nvidia_header_directory

    folders = [find_nvidia_header_directory("cudart"), *_on_path("triton/backends/nvidia/include")]
    headers = [Path(folder, "cuda.h") for folder in folders if folder]
    if not (header := next(filter(Path.exists, headers), None)):
        raise CannotBuild("cuda.h is not installed")
    return built(_identities([header, *_WRITERS]), _SOURCES, partial(_build_driver, header))


def for_torch(torch_folder: Path, driver_folder: Path) -> list[Path]:
    """Return the stand-ins for the libraries that torch links, cudart first. Raises CannotBuild."""
    real = _linked(torch_folder)
    if "cudart" not in real:
        raise CannotBuild("this torch does not link the shared CUDA runtime")
    inputs = [_identities([*real.values(), *_WRITERS]), str(driver_folder)]
    folder = built(inputs, _SOURCES, partial(_build_libraries, real, driver_folder))
    return [folder / path.name for path in real.values()]


def _linked(torch_folder: Path) -> dict[str, Path]:
    """Return the path of each NVIDIA library that torch links.

    A library that the loader does not find is looked for along `sys.path`, as torch itself does.
    """
    users = [torch_folder / f"lib/libtorch_cuda{part}.so" for part in ("", "_linalg")]
    listing = subprocess.run(["ldd", *users], capture_output=True, text=True).stdout
    found = {}
    for name in _LIBRARIES:
        if match := re.search(rf"\t(lib{name}\.so\.\d+) => (?:(/.*) \()?", listing):
            wheels = _on_path(f"nvidia/*/lib/{match[1]}")
            if not (path := match[2] or next(wheels, None)):
                raise CannotBuild(f"{match[1]} is not installed")
            found[name] = Path(os.path.normpath(path))
    return found


def _on_path(pattern: str) -> Iterator[str]:
    for folder in sys.path:
        yield from sorted(glob.glob(os.path.join(glob.escape(os.path.abspath(folder)), pattern)))


def _identities(files: Iterable[Path]) -> list[object]:
    return [(str(file), (status := file.stat()).st_size, status.st_mtime_ns) for file in files]


def _build_driver(header: Path, folder: Path) -> None:
    core = [_SOURCES / f"{name}.c" for name in ("dry", "memory", "origins", "sha256")]
    link(folder / CORE, "-O2", *core)
    flags = ["-isystem", str(header.parent), f"-I{_SOURCES}", f"-I{folder}"]
    text = cc("-E", "-P", "-xc", header)
    attributes = dict.fromkeys(re.findall(r"\bCU_DEVICE_ATTRIBUTE_(\w+)\s*=", text))
    rows = (f'{{"{name}", CU_DEVICE_ATTRIBUTE_{name}}},\n' for name in attributes)
    (folder / "attributes.inc").write_text("".join(rows))
    (folder / "releases.inc").write_text("".join(_first_releases(header.parent)))
    declared = prototypes(text)
    names = [name for name in declared if re.match("cu[A-Z]", name)]
    rest = _write(folder / "driver.c", "cuda.h", definitions(names, declared, _DRIVER_POLICY))
    sources = [*sorted(_SOURCES.glob("driver_*.c")), rest]
    link(folder / DRIVER, *flags, *sources, folder / CORE, "-Wl,-rpath,$ORIGIN", "-ldl")
    (folder / "libcuda.so").symlink_to(DRIVER)


def _first_releases(include: Path) -> Iterator[str]:
    """Yield a C initializer for each driver entry point, with the CUDA version that added it."""
    text = "".join(path.read_text(errors="replace") for path in include.glob("cuda*Typedefs.h"))
    found = [(name, int(version)) for name, version in re.findall(r"\*\s*PFN_(\w+)_v(\d+)", text)]
    for name, version in dict(sorted(found, reverse=True)).items():
        yield f'{{"{name}", {version}}},\n'


def _build_libraries(real: dict[str, Path], driver_folder: Path, folder: Path) -> None:
    for name in _REPLACED_HEADERS:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("#include <host_defines.h>\n")
    includes = dict.fromkeys(path.resolve().parents[1] / "include" for path in real.values())
    flags = [f"-I{folder}", f"-I{_SOURCES}", *(f"-isystem{path}" for path in includes), "-w"]
    for name, path in real.items():
        header, policy = _LIBRARIES[name]
        if not any((include / header).exists() for include in includes):
            raise CannotBuild(f"{header} is not installed beside {path}")
        rest = _write(folder / f"{name}.c", header, [])
        declared = prototypes(cc("-E", "-P", *flags, rest))
        versions, names = _exports(path)
        _write(rest, header, definitions(names, declared, policy))
        script = folder / f"{name}.map"
        script.write_text(f"{''.join(versions[:1])} {{ global: *; }};")
        needed = [
            f"{driver_folder}/{CORE}",
            f"{driver_folder}/{DRIVER}",
            f"-Wl,-rpath,{driver_folder}",
        ]
        own = _SOURCES.glob(f"{name}.c")
        link(folder / path.name, *flags, *own, rest, *needed, f"-Wl,--version-script={script}")


def _write(path: Path, header: str, bodies: Iterable[str]) -> Path:
    path.write_text("".join([f'#include "dry.h"\n#include <{header}>\n', *bodies]))
    return path


def _exports(library: Path) -> tuple[list[str], list[str]]:
    """Return a library's symbol versions, if it has any, and the functions that it exports."""
    from elftools.elf.elffile import ELFFile

    with library.open("rb") as file:
        table: Any = ELFFile(file).get_section_by_name(".dynsym")
        symbols = list(table.iter_symbols())
    versions = [s.name for s in symbols if s["st_shndx"] == "SHN_ABS"]
    defined = (s for s in symbols if s["st_shndx"] != "SHN_UNDEF")
    functions = {s.name for s in defined if s["st_info"]["type"] == "STT_FUNC"}
    return versions, sorted(functions - {"_init", "_fini"})
