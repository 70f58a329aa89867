"""Derives `kbundle/compiler/cuda/macros.txt` from the installed nvcc, in about a minute.

Run `python -m tests.compiler.cuda.macro_table` on x86-64 Linux.
"""

import re
import subprocess
import textwrap
from collections import defaultdict
from pathlib import Path

from cuda.bindings import nvrtc

from kbundle.compiler.cuda import toolkit

DIALECTS = ("default", "c++14", "c++17", "c++20")
STAND_INS = Path(toolkit.STAND_INS)
HEADERS = [
    *sorted(p.name for p in STAND_INS.iterdir() if p.is_file()),
    *("sys/types.h", "cuda.h", "cuda_runtime_api.h", "cuda_fp16.h", "cuda_bf16.h", "cuda_fp8.h"),
    *("cuComplex.h", "mma.h", "math_constants.h", "device_launch_parameters.h"),
    *("cuda/std/cfloat", "cuda/std/cstdint"),
]
LIBRARIES = ("cub/cub.cuh", "cooperative_groups.h", "cuda/std/cmath", "cuda/barrier")
"""What these bring varies with their release, so the table has only the names."""
_WORDS = "char short int long signed unsigned float double void const constexpr noexcept inline"
_WORDS += " true false __inline __attribute__ __always_inline__ __restrict"
_LOOKS_FOR_TBB = "_GLIBCXX_USE_TBB_PAR_BACKEND"
_WORDS += " __ushort_as_half __ushort_as_bfloat16"
_NOT_READ_BY_NVRTC = re.compile(r"/usr/(include|lib)/|.*/cuda_(fp|bf)16\.hpp")
_LITERAL = r"""L?'(?:\\.|[^'])+'|"[^"]*"|\.?\d(?:[eEpP][-+]|[\w.])*"""


def preprocess(source, *options):
    """What nvcc's device pass makes of a source, even if some macro objects to being expanded."""
    command = [toolkit.find_nvcc().path, "-E", "-x=cu", "--expt-relaxed-constexpr", *options, "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return done.stdout


def expansions(source, names, *options):
    lines = "".join(f'"@{name}" {name}\n' for name in names)
    parts = re.split(r'"@(\w+)"', preprocess(source + lines, "-Xcompiler=-P", *options))[1:]
    return {n: " ".join(value.split()) for n, value in zip(parts[::2], parts[1::2], strict=True)}


def _defined(source, options):
    """For each macro, whether it comes from a header that NVRTC has too."""
    found, path = {}, ""
    for line in preprocess(source, "-Xcompiler=-dD", *options).splitlines():
        if match := re.match(r'# \d+ "(.*)"', line):
            path = match[1]
        elif match := re.match(r"#define (\w+)", line):
            found[match[1]] = path.startswith("/") and not _NOT_READ_BY_NVRTC.match(path)
        elif match := re.match(r"#undef (\w+)", line):
            found.pop(match[1], None)
    return found


def _built_into_nvrtc(names):
    source = "".join(f"#ifdef {name}\n#warning @{name}\n#endif\n" for name in names)
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"k.cu", 0, [], [])
    nvrtc.nvrtcCompileProgram(program, 2, [b"--no-cache", b"--gpu-architecture=compute_90"])
    nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
    return set(re.findall(r"@(\w+)", log.decode()))


def _is_plain(value):
    return set(re.findall(r"\w+", re.sub(_LITERAL, "", value))) <= {*_WORDS.split()}


def _rows(dialect):
    """Each macro's name, the headers that bring it, and its value."""
    options = ["-arch=sm_90", *([f"-std={dialect}"] if dialect != "default" else [])]
    always, brought = _defined("", options), defaultdict(list)
    for header in HEADERS:
        for name, is_toolkits in _defined(f"#include <{header}>\n", options).items():
            if name not in always and not is_toolkits:
                brought[name].append(header)
    everything = "".join(f"#include <{header}>\n" for header in HEADERS)
    names = [name for name in (*always, *brought) if name != "__CUDACC_VER__"]
    values = expansions(everything, names, *options)
    built_in = _built_into_nvrtc(names)
    for name in names:
        value = values[name] if _is_plain(values[name]) and name != _LOOKS_FOR_TBB else "?"
        is_cudas = always.get(name) or name.startswith(("__CUDA", "__cplusplus"))
        if name not in built_in or not (is_cudas or value == "?"):
            yield name, " ".join(brought.get(name, ())), value
    for name, is_toolkits in _defined(
        "".join(f"#include <{h}>\n" for h in LIBRARIES), options
    ).items():
        if not is_toolkits and name not in always and name not in brought:
            yield name, "<libraries>", "?"


def table():
    dialects, sections = defaultdict(list), defaultdict(lambda: defaultdict(list))
    for dialect in DIALECTS:
        for row in _rows(dialect):
            dialects[row].append(dialect)
    for (name, headers, value), some in sorted(dialects.items()):
        sections[headers, " ".join(some)][value].append(name)
    lines = [f"[{' '.join(DIALECTS)}] {' '.join(HEADERS)}"]
    for (headers, some), values in sorted(sections.items()):
        lines.append(f"[{some}] {headers}".rstrip())
        for value, names in values.items():
            lines += (f"{part} = {value}".rstrip() for part in textwrap.wrap(" ".join(names), 90))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    STAND_INS.with_name("macros.txt").write_text(table())
