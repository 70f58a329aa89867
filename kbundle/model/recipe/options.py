"""Compiler flags as people write them for nvcc, brought to one spelling or refused by name."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field

from kbundle.model.recipe.settings import Setting, tidy_path

_LONG_NAMES = {
    "D": "define-macro",
    "G": "device-debug",
    "I": "include-path",
    "L": "library-path",
    "O": "optimize",
    "Ofc": "Ofast-compile",
    "Ofast-compile": "Ofast-compile",
    "U": "undefine-macro",
    "Werror": "Werror",
    "Xcompiler": "compiler-options",
    "Xlinker": "linker-options",
    "Xptxas": "ptxas-options",
    "arch": "gpu-architecture",
    "ccbin": "compiler-bindir",
    "code": "gpu-code",
    "dc": "device-c",
    "default-device": "device-as-default-execution-space",
    "dlto": "dlink-time-opt",
    "expt-extended-lambda": "extended-lambda",
    "g": "debug",
    "gencode": "generate-code",
    "include": "pre-include",
    "isystem": "system-include",
    "l": "library",
    "lineinfo": "generate-line-info",
    "lto": "dlink-time-opt",
    "m": "machine",
    "o": "output-file",
    "optf": "options-file",
    "rdc": "relocatable-device-code",
    "t": "threads",
    "v": "verbose",
    "w": "disable-warnings",
}
_TAKES_VALUE = {
    *("define-macro", "undefine-macro", "include-path", "library", "library-path", "optimize"),
    *("compiler-options", "linker-options", "ptxas-options", "Xcudafe", "Xfatbin", "Werror"),
    *("std", "maxrregcount", "ftz", "fmad", "prec-div", "prec-sqrt", "threads", "cudart"),
    *("diag-suppress", "diag-warn", "diag-error", "compiler-bindir", "default-stream"),
    "system-include",
    *("relocatable-device-code", "machine", "x", "dopt", "Ofast-compile", "split-compile"),
}
_MACRO = re.compile(r"[A-Za-z_]\w*(?:\([\w, .]*\))?")
_NEXT_MACRO = re.compile(r",(?=[A-Za-z_]\w*(?:=|,|$))(?![^(<{]*[)>}])")
"""nvcc splits at every comma. This leaves alone one inside brackets, or before a number."""
_PREPROCESSOR = re.compile(r"-(?:[DUI]|isystem|include)(.*)")
_CHANGES_TYPES = re.compile(r"-f(?:(?:no-)?(?:un)?signed-char|short-(?:enums|wchar)|pack-struct)")
_JOINED = ("-D", "-U", "-I", "-L", "-O", "-l")
_UNCHANGED = {"use_fast_math", "restrict", "extra-device-vectorization", "expt-relaxed-constexpr"}
_NO_EFFECT = {
    *("optimize", "debug", "linker-options", "Xfatbin", "threads", "cudart"),
    *("library", "library-path", "c", "compile", "shared", "m64", "default-stream"),
    *("Wno-deprecated-gpu-targets", "forward-unknown-to-host-compiler", "machine", "x", "verbose"),
    *("fPIC", "fopenmp", "pthread", "Wall", "Wextra", "res-usage", "resource-usage"),
    *("device-as-default-execution-space", "use-local-env", "forward-unknown-to-host-linker"),
}
"""They affect only host code or nvcc's messages, or ask for what kbundle does anyway."""
_REFUSED = {
    "list the architectures in `targets` instead": "gpu-architecture gpu-code generate-code",
    "a module must be complete without linking, so #include what the kernels call instead": (
        "relocatable-device-code device-c dlink-time-opt dlink"
    ),
    "kbundle chooses the output itself, so remove it": (
        "output-file ptx cubin fatbin E M MD MM MMD MF keep pch create-pch use-pch "
        "dryrun run optix-ir fdevice-syntax-only frandom-seed"
    ),
    "put an #include at the top of the source instead": "pre-include",
    "list that file's flags here instead": "options-file",
}


@dataclass
class Flags:
    options: list[str] = field(default_factory=list)
    include: list[str] = field(default_factory=list)
    system: list[str] = field(default_factory=list)
    """Searched after `include`, even if that has them too."""
    defines: dict[str, str] = field(default_factory=dict)


def parse_options(setting: Setting) -> Flags:
    """Sort `options` into flags, include folders and macros, and drop what only the host uses."""
    flags = Flags()
    _sort(_words(setting), flags)
    flags.include = [folder for folder in flags.include if folder not in flags.system]
    flags.include += flags.system
    return flags


def _sort(words: Iterator[tuple[str, Setting]], flags: Flags) -> None:
    for word, origin in words:
        name, value = _split(word, origin)
        if name in _TAKES_VALUE and value is None:
            value, _ = next(words, (None, None))
        if name in _TAKES_VALUE and not value:
            raise origin.error(f"{word} needs a value.", f"Write {word.rstrip('=')}=VALUE.")
        if name in _NO_EFFECT or (name, value) == ("relocatable-device-code", "false"):
            continue
        for fix, names in _REFUSED.items():
            if name in names.split():
                raise origin.error(f"{word} is not supported: {fix}.")
        if name == "include-path" and value:
            flags.include.append(tidy_path(value))
        elif name == "system-include" and value:
            flags.system.append(tidy_path(value))
        elif name == "compiler-options" and value:
            _sort(_for_device_too(value, origin), flags)
        elif name == "define-macro" and value:
            for macro, equals, text in (one.partition("=") for one in _NEXT_MACRO.split(value)):
                if not _MACRO.fullmatch(macro):
                    raise origin.error(f"{macro!r} is not a macro's name.", "Write -DNAME=VALUE.")
                flags.defines[macro] = text if equals else "1"
        elif name == "undefine-macro" and value in flags.defines:
            del flags.defines[value]
        elif name in _TAKES_VALUE or name in _UNCHANGED or name in _LONG_NAMES.values():
            flags.options.append(f"--{name}" if value is None else f"--{name}={value}")
        else:
            flags.options.append(word)


def _for_device_too(host_flags: str, origin: Setting) -> Iterator[tuple[str, Setting]]:
    """nvcc preprocesses device code with the host compiler, so some of its flags count."""
    words = iter(re.split(r"[, ]+", host_flags.strip("\"'")))
    for word in words:
        if _CHANGES_TYPES.match(word):
            raise origin.error(
                f"{word} is not supported: it changes types in device code too. Spell those types "
                "out in the source, and remove it."
            )
        if match := _PREPROCESSOR.fullmatch(word):
            flag = word.removesuffix(match[1])
            yield from ((flag, origin), (match[1] or next(words, ""), origin))


def _words(setting: Setting) -> Iterator[tuple[str, Setting]]:
    for item in setting.items():
        # Only "-O3 -lineinfo" and "-I include" are split: "-DNAME=long long" is one flag.
        first, _, rest = item.line().strip().partition(" ")
        several = rest.lstrip().startswith("-") or (
            rest and first.startswith("-") and _split(first, item)[1] is None
        )
        words = item.convert(shlex.split) if several else [item.line().strip()]
        yield from ((word, item) for word in words)


def _split(word: str, origin: Setting) -> tuple[str, str | None]:
    if not word.startswith("-"):
        raise origin.error(f"{word!r} is not a flag.", "Name source files in `source`.")
    name, equals, value = word.lstrip("-").partition("=")
    if name not in _LONG_NAMES and word.startswith(_JOINED) and len(word) > 2:
        return _LONG_NAMES[word[1]], word[2:]
    return _LONG_NAMES.get(name, name), value if equals else None
