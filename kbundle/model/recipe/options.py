"""Compiler flags as people write them for nvcc, brought to one spelling or refused by name."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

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
"""A comma between macros. Unlike nvcc, this skips a comma inside brackets or before a number."""
_PREPROCESSOR = re.compile(r"-(?:[DUI]|isystem|include)(.*)")
_CHANGES_TYPES = re.compile(r"-f(?:(?:no-)?(?:un)?signed-char|short-(?:enums|wchar)|pack-struct)")
_FOR_LINKER = re.compile(r"-W[al]\\?,(?:(?!,-(?:[DUIfim]|Wp|std|pthread))\S)*")
"""A `-Wl` or `-Wa` flag. Its arguments end at a space, or at what looks like a compiler flag."""
_HOST_MACROS = {"-fopenmp": ["-D_OPENMP=201511", "-D_REENTRANT"], "-pthread": ["-D_REENTRANT"]}
_HARMLESS_TO_HOST = re.compile(
    r"-(?:W(?!p$).*|w|pedantic(?:-errors)?|O[0-3gsz]?|g(?:gdb|dwarf-?)?\d?|[lL].+|m64|mtune=.+|pipe"
    r"|mcmodel=.+|m(?:no-)?omit-leaf-frame-pointer|shared|rdynamic|static(?:-lib.+)?|(?:no-)?pie|pg"
    r"|-coverage|f(?:no-)?(?:pic|PIC|pie|PIE|plt|common|lto(?:=.+)?|fat-lto-objects|use-ld=.+"
    r"|visibility[=-].+|semantic-interposition|gnu-unique|strict-aliasing|omit-frame-pointer"
    r"|(?:function|data)-sections|(?:asynchronous-)?unwind-tables|stack-(?:protector|clash).*"
    r"|unroll-loops|tree-vectorize|inline(?:-functions)?|openmp-simd|fp-contract=.+|permissive"
    r"|diagnostics-.+|color-diagnostics|message-length=.+|max-errors=.+|debug-prefix-map=.+"
    r"|profile-arcs|test-coverage)|fexceptions|frtti)"
)
"""Host compiler flags that affect only host code, messages, or macros that describe host code."""
_HARMLESS_TO_FRONT_END = re.compile(r"--(?:diag_\w+|display_error_number|no_warnings)(?:=.*)?|\w+")
_JOINED = ("-D", "-U", "-I", "-L", "-O", "-l")
_UNCHANGED = {"use_fast_math", "restrict", "extra-device-vectorization", "expt-relaxed-constexpr"}
_NO_EFFECT = {
    *("optimize", "debug", "linker-options", "Xfatbin", "threads", "cudart"),
    *("library", "library-path", "c", "compile", "shared", "m64"),
    *("Wno-deprecated-gpu-targets", "forward-unknown-to-host-compiler", "machine", "x", "verbose"),
    *("fPIC", "Wall", "Wextra", "res-usage", "resource-usage"),
    *("device-as-default-execution-space", "use-local-env", "forward-unknown-to-host-linker"),
}
"""Flags that affect only host code or nvcc's messages, or ask for what kbundle does anyway."""
_NOT_RELOCATABLE = ("relocatable-device-code", "false")
_REFUSED = {
    "List the architectures in `targets` instead.": "gpu-architecture gpu-code generate-code",
    "A module must be complete without linking, so #include what the kernels call instead.": (
        "relocatable-device-code device-c dlink-time-opt dlink"
    ),
    "kbundle chooses the output itself, so remove it.": (
        "output-file ptx cubin fatbin E M MD MM MMD MF keep pch create-pch use-pch "
        "dryrun run optix-ir fdevice-syntax-only frandom-seed"
    ),
    "Put an #include at the top of the source instead.": "pre-include",
    "List that file's flags here instead.": "options-file",
}
"""The long names of unsupported flags, by the fix for them."""


@dataclass
class Flags:
    options: list[str] = field(default_factory=list)
    include: list[str] = field(default_factory=list)
    system: list[str] = field(default_factory=list)
    """The `-isystem` folders. They are searched last, even if `include` lists them too."""
    defines: dict[str, str] = field(default_factory=dict)


class _Flag(NamedTuple):
    word: str
    name: str
    value: str | None
    origin: Setting


def parse_options(setting: Setting) -> Flags:
    """Sort `options` into flags, include folders and macros, and drop what only the host uses."""
    flags = Flags()
    own = [*_paired(_words(setting))]
    dialect = [value for _, name, value, _ in own if name == "std"][-1:] or ["c++17"]
    # nvcc puts the host compiler's flags before its own, wherever they are written.
    host = (word for flag in own for word in _for_device_too(flag, f"-std={dialect[0]}"))
    for flag in (*_paired(host), *own):
        _sort(flag, flags)
    flags.include = [folder for folder in flags.include if folder not in flags.system]
    flags.include += flags.system
    return flags


def _paired(words: Iterator[tuple[str, Setting]]) -> Iterator[_Flag]:
    for word, origin in words:
        name, value = _split(word, origin)
        if name in _TAKES_VALUE and value is None:
            value, _ = next(words, (None, None))
        if name in _TAKES_VALUE and not value:
            raise origin.error(f"{word} needs a value.", f"Write {word.rstrip('=')}=VALUE.")
        for fix, names in _REFUSED.items():
            if name in names.split() and (name, value) != _NOT_RELOCATABLE:
                raise origin.error(f"{word} is not supported.", fix)
        yield _Flag(word, name, value, origin)


def _sort(flag: _Flag, flags: Flags) -> None:
    word, name, value, origin = flag
    if name in _NO_EFFECT or (name, value) == _NOT_RELOCATABLE:
        return
    if name == "compiler-options" or word in _HOST_MACROS:
        return
    if name == "Xcudafe" and value:
        _check_front_end(value, origin)
    if name == "include-path" and value:
        flags.include.append(tidy_path(value))
    elif name == "system-include" and value:
        flags.system.append(tidy_path(value))
    elif name == "default-stream":
        flags.defines |= (
            {"CUDA_API_PER_THREAD_DEFAULT_STREAM": "1"} if value == "per-thread" else {}
        )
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


def _for_device_too(flag: _Flag, dialect: str) -> Iterator[tuple[str, Setting]]:
    """Yield the host flags that affect device code, which nvcc has the host compiler preprocess."""
    origin = flag.origin
    if flag.name == "compiler-options":
        words = iter(_parts(_FOR_LINKER.sub("", flag.value or "")))
    else:
        words = iter([flag.word] if flag.word in _HOST_MACROS else [])
    for word in words:
        if match := _PREPROCESSOR.fullmatch(word):
            name = word.removesuffix(match[1])
            yield from ((name, origin), (match[1] or next(words, ""), origin))
        elif word in _HOST_MACROS:
            yield from ((macro, origin) for macro in _HOST_MACROS[word])
        elif word not in (dialect, "-Wp", "-Xpreprocessor") and not _HARMLESS_TO_HOST.fullmatch(
            word
        ):
            raise origin.error(f"-Xcompiler {word} is not supported.", _host_flag_fix(word))


def _host_flag_fix(word: str) -> str:
    if _CHANGES_TYPES.match(word):
        return "It changes types in device code too. Spell them out in the source, and remove it."
    if word.startswith("-imacros"):
        return "Put an #include at the top of the source instead."
    if word.startswith(("-iquote", "-idirafter")):
        return "Name that folder with -I or -isystem instead."
    if word.startswith("-std="):
        return "Give -std to nvcc itself instead."
    return (
        "It may change how device code is preprocessed. No host code is built, so remove it, and "
        "give any macro that the kernels need with -D."
    )


def _check_front_end(value: str, origin: Setting) -> None:
    """Refuse the `-Xcudafe` flags that may change device code, since NVRTC cannot take them."""
    for word in _parts(value):
        if not _HARMLESS_TO_FRONT_END.fullmatch(word):
            raise origin.error(
                f"-Xcudafe {word} is not supported: it may change device code.",
                "Keep only the flags for messages, such as --diag_suppress.",
            )


def _parts(value: str) -> list[str]:
    return re.findall(r"[^, ]+", value.strip("\"'"))


def _words(setting: Setting) -> Iterator[tuple[str, Setting]]:
    for item in setting.items():
        # Only "-O3 -lineinfo" and "-I include" are split: "-DNAME=long long" is one flag.
        first, _, rest = item.line().strip().partition(" ")
        several = rest.lstrip().startswith("-") or (
            rest and first.startswith("-") and _split(first, item)[1] is None
        )
        words = item.shell_words() if several else [item.line().strip()]
        yield from ((word, item) for word in words)


def _split(word: str, origin: Setting) -> tuple[str, str | None]:
    if not word.startswith("-"):
        raise origin.error(f"{word!r} is not a flag.", "Name source files in `source`.")
    name, equals, value = word.lstrip("-").partition("=")
    if name not in _LONG_NAMES and word.startswith(_JOINED) and len(word) > 2:
        return _LONG_NAMES[word[1]], word[2:]
    return _LONG_NAMES.get(name, name), value if equals else None
