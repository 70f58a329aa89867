"""Lists NVIDIA's libraries, with the package of each and the headers that are for host code."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Library(NamedTuple):
    prefix: str
    """A pattern for how the library's headers start. Its identifiers do too, in either case."""
    package: str
    host_headers: str = ""
    brings: str = ""
    """The headers that the host headers include, and that a kernel may rely on."""


_HALVES = "cuComplex.h cuda_fp16.h cuda_bf16.h"
_LIBRARIES = (
    Library("cublas", "nvidia-cublas", "cublas.h cublas_v2.h cublasLt.h cublasXt.h", _HALVES),
    Library("cudnn", "nvidia-cudnn-cu13", "cudnn.h", "stdint.h"),
    Library("cudss", "nvidia-cudss-cu13", "cudss.h", "stdint.h"),
    Library("cufftdx|cublasdx|curanddx|cusolverdx", "nvidia-mathdx"),
    Library("cufft", "nvidia-cufft", "cufft.h cufftXt.h", "cuComplex.h"),
    Library("cufile", "nvidia-cufile", "cufile.h"),
    Library("cupti", "nvidia-cuda-cupti", "cupti.h", "cuda.h stdint.h"),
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
HOST = {header: library for library in _LIBRARIES for header in library.host_headers.split()}
_MISSING = re.compile(r'open source file "(.*?)"|error: (\S+): No such file')


def owner(header: str) -> Library | None:
    """Return the library that has this header, by the longest matching prefix."""
    fits = ((match.end(), each) for each in _LIBRARIES if (match := re.match(each.prefix, header)))
    return max(fits, default=(0, None))[1]


def host_headers(tried: Iterable[str]) -> list[str]:
    """Return the host headers that are among the paths that a compiler tried."""
    paths = [f"/{path}" for path in tried]
    return [name for name in HOST if any(path.endswith(f"/{name}") for path in paths)]


def missing(errors: Iterable[str]) -> list[str]:
    """Return the headers that these errors report as not found."""
    return [one or other for error in errors for one, other in _MISSING.findall(error)]


def is_named(headers: Iterable[str], names: Iterable[str]) -> bool:
    """Whether any of `names` has the prefix of a library that owns one of `headers`."""
    prefixes = [HOST[header].prefix for header in headers]
    return any(re.match(f"(?i)_*(?:{prefix})", name) for name in names for prefix in prefixes)


def is_used(headers: Iterable[str], errors: Iterable[str]) -> bool:
    """Whether the errors of a compile with stand-ins name something from these libraries."""
    headlines = "\n".join(error.partition("\n")[0] for error in errors)
    return is_named(headers, re.findall(r'"(\w+)', headlines))


def advice(errors: Iterable[str], cuda: int) -> Iterator[str]:
    """Yield a sentence that says which package to install, for each missing header."""
    for name in dict.fromkeys(missing(errors)):
        if library := owner(name):
            package = library.package
            if cuda != 13 and package != "nvidia-mathdx":
                package = f"{package.removesuffix('-cu13')}-cu{cuda}"
            yield f"{name} comes with the package {package}. Run `pip install {package}`."
