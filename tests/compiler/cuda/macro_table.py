"""Asks nvcc for its macros, and derives `kbundle/compiler/cuda/host_macros.txt` from them.

Run `python -m tests.compiler.cuda.macro_table` on the host that `host_macros.HOST` names.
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
    *sorted(path.name for path in STAND_INS.iterdir() if path.is_file()),
    *("sys/types.h", "cuda.h", "cuda_fp16.h", "cuda_bf16.h"),
]
_TYPE_WORDS = {"char", "short", "int", "long", "signed", "unsigned", "float", "double"}
_LITERAL = r"""L?'(?:\\.|[^'])+'|"[^"]*"|(?<!\w)\.?\d(?:[eEpP][-+]|[\w.])*"""


def preprocess(source, *options):
    """What nvcc's device pass makes of a source."""
    command = [toolkit.find_nvcc().path, "-E", "-x=cu", "--expt-relaxed-constexpr", *options, "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True).stdout


def listed(source, *options):
    return re.findall(r"^#define (\w+)", preprocess(source, "-Xcompiler=-dM", *options), re.M)


def expansions(source, names, *options):
    lines = "".join(f'"@{name}" {name}\n' for name in names)
    parts = re.split(r'"@(\w+)"', preprocess(source + lines, "-Xcompiler=-P", *options))[1:]
    return {n: " ".join(value.split()) for n, value in zip(parts[::2], parts[1::2], strict=True)}


def _origins(source, options):
    """Whether each macro comes from the "compiler", the "system"'s headers or the "toolkit"'s."""
    found, origin = {}, ""
    for line in preprocess(source, "-Xcompiler=-dD", *options).splitlines():
        if match := re.match(r'# \d+ "(.*)"', line):
            system = re.match("/usr/(include|lib)/", match[1])
            origin = "system" if system else "toolkit" if match[1][0] == "/" else "compiler"
        elif match := re.match(r"#define (\w+)", line):
            found[match[1]] = origin
        elif match := re.match(r"#undef (\w+)", line):
            found.pop(match[1], None)
    return found


def _built_into_nvrtc(names, dialect):
    source = "".join(f"#ifdef {name}\n#warning @{name}\n#endif\n" for name in names)
    options = [b"--no-cache", b"-arch=compute_90", f"-std={dialect}".encode()]
    options = options[:2] if dialect == "default" else options
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"k.cu", 0, [], [])
    nvrtc.nvrtcCompileProgram(program, len(options), options)
    nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
    return set(re.findall(r"@(\w+)", log.decode()))


def _is_plain(value):
    return set(re.findall(r"\w+", re.sub(_LITERAL, "", value))) <= _TYPE_WORDS


def _rows(dialect):
    """Each macro's name, what brings it, and its value."""
    options = ["-arch=sm_90", *([f"-std={dialect}"] if dialect != "default" else [])]
    origins, brought = _origins("", options), defaultdict(list)
    for header in HEADERS:
        for name, origin in _origins(f"#include <{header}>\n", options).items():
            if name not in origins and origin == "system":
                brought[name].append(header)
    everything = "".join(f"#include <{header}>\n" for header in HEADERS)
    values = expansions(everything, brought, *options) | expansions("", origins, *options)
    built_in = _built_into_nvrtc(values, dialect)
    for name, value in values.items():
        if name != "__NVCC__" and (name not in built_in or name.startswith("__cpp_")):
            unasked = "compiler" if origins.get(name) == "compiler" else "runtime"
            yield name, " ".join(brought.get(name, [unasked])), value if _is_plain(value) else "?"


def table():
    dialects, sections = defaultdict(list), defaultdict(lambda: defaultdict(list))
    for dialect in DIALECTS:
        for row in _rows(dialect):
            dialects[row].append(dialect)
    for (name, origin, value), some in sorted(dialects.items()):
        sections[origin, " ".join(some)][value].append(name)
    lines = ["# Written by tests/compiler/cuda/macro_table.py."]
    for (origin, some), values in sorted(sections.items()):
        lines.append(f"[{some}] {origin}")
        for value, names in values.items():
            lines += (f"{part} = {value}".rstrip() for part in textwrap.wrap(" ".join(names), 90))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    STAND_INS.with_name("host_macros.txt").write_text(table())
