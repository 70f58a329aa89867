"""NVIDIA's libraries: which package has each header, and stand-ins for those of host libraries.

Kernel files often include a host library that they never use. A source that compiles with next to
nothing in that header's place does not use it, unless it asks the preprocessor about it.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from kbundle.compiler.cuda.ptx import COMMENTS
from kbundle.compiler.sandbox import Sandbox


class Library(NamedTuple):
    prefix: str
    """Of its headers, and in either case of its names."""
    package: str
    host_headers: str = ""
    brings: str = ""
    """What those include that a kernel may rely on."""


_HALVES = "cuComplex.h cuda_fp16.h cuda_bf16.h"
_LIBRARIES = (
    Library("cublas", "nvidia-cublas", "cublas.h cublas_v2.h cublasLt.h cublasXt.h", _HALVES),
    Library("cudnn", "nvidia-cudnn-cu13", "cudnn.h", "stdint.h"),
    Library("cudss", "nvidia-cudss-cu13", "cudss.h", "stdint.h"),
    Library("cufftdx|cublasdx|curanddx|cusolverdx", "nvidia-mathdx"),
    Library("cufft", "nvidia-cufft", "cufft.h cufftXt.h", "cuComplex.h"),
    Library("cufile", "nvidia-cufile", "cufile.h"),
    Library("cupti", "nvidia-cuda-cupti", "cupti.h"),
    Library("curand", "nvidia-curand", "curand.h"),
    Library("cusolver", "nvidia-cusolver", "cusolverDn.h cusolverSp.h cusolverRf.h", _HALVES),
    Library("cusparse", "nvidia-cusparse", "cusparse.h cusparse_v2.h", "cuComplex.h cuda_fp16.h"),
    Library("cusparseLt", "nvidia-cusparselt-cu13", "cusparseLt.h", "cuda_fp16.h"),
    Library("cutensor", "cutensor-cu13", "cutensor.h"),
    Library("cuda_profiler|cudaProfiler", "nvidia-cuda-profiler-api", "cuda_profiler_api.h"),
    Library("nccl", "nvidia-nccl-cu13", "nccl.h", "cuda_fp16.h cuda_bf16.h"),
    Library("npp", "nvidia-npp", "npp.h nppi.h npps.h"),
    Library("nvjpeg", "nvidia-nvjpeg", "nvjpeg.h"),
    Library("nvml", "nvidia-nvml-dev", "nvml.h"),
    Library("nvshmem", "nvidia-nvshmem-cu13"),
    Library("nvtx|nvToolsExt", "nvidia-nvtx", "nvToolsExt.h nvtx3/nvToolsExt.h nvtx3/nvtx3.hpp"),
)
_HOST = {header: library for library in _LIBRARIES for header in library.host_headers.split()}
_MISSING = re.compile(r'open source file "(.*?)"|error: (\S+): No such file')
_CONDITION = re.compile(r"^[ \t]*#[ \t]*(?:el)?if(?:n?def)?(.*)", re.MULTILINE)
_DEFINITION = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(.*)", re.MULTILINE)


def owner(header: str) -> Library | None:
    """The library whose prefix fits best."""
    fits = ((match.end(), each) for each in _LIBRARIES if (match := re.match(each.prefix, header)))
    return max(fits, default=(0, None))[1]


def host_headers(tried: Iterable[str]) -> list[str]:
    """Those among the paths that a compiler tried."""
    paths = [f"/{path}" for path in tried]
    return [name for name in _HOST if any(path.endswith(f"/{name}") for path in paths)]


def mount_stand_ins(sandbox: Sandbox) -> str:
    return sandbox.mount("unused", _stand_ins(sandbox.scratch))


def is_asked_about(headers: Iterable[str], sources: Iterable[bytes]) -> bool:
    """Whether a source's `#if` tests these libraries, itself or through its own macros."""
    text = b"\n".join(sources).decode(errors="replace")
    text = COMMENTS.sub(lambda match: match[1] or " ", re.sub(r"\\\r?\n", "", text))
    definitions = _DEFINITION.findall(text)
    # An include guard such as CUBLAS_UTILS_H is the source's own.
    own = {name for name, body in definitions if not body.strip()}
    prefixes = "|".join(_HOST[header].prefix.upper() for header in headers)
    pending, seen = _CONDITION.findall(text), set[str]()
    for line in pending:
        names = set(re.findall(r"\w+", line)) - seen
        seen |= names
        if any(re.match(f"_*(?:{prefixes})", name) for name in names - own):
            return True
        if any(header in line for header in _HOST):
            return True
        pending += [body for name, body in definitions if name in names]
    return False


def is_used(headers: Iterable[str], errors: Iterable[str]) -> bool:
    """Whether the errors of a compile with stand-ins are for want of these libraries."""
    prefixes = "|".join(_HOST[header].prefix for header in headers)
    return any(re.search(f'(?i)"(?:{prefixes})', error.partition("\n")[0]) for error in errors)


def advice(errors: Iterable[str], cuda: int) -> Iterator[str]:
    """The package of each header that these errors miss."""
    names = (one or other for error in errors for one, other in _MISSING.findall(error))
    for name in dict.fromkeys(names):
        if library := owner(name):
            package = library.package
            if cuda != 13 and package != "nvidia-mathdx":
                package = f"{package.removesuffix('-cu13')}-cu{cuda}"
            yield f"{name} comes with the package {package}. Run `pip install {package}`."


@cache
def _stand_ins(scratch: Path) -> str:
    for header, library in _HOST.items():
        (path := scratch / "unused" / header).parent.mkdir(parents=True, exist_ok=True)
        names = ("cuda_runtime.h", *library.brings.split())
        path.write_text("".join(f"#include <{name}>\n" for name in names))
    return str(scratch / "unused")
