"""Gives the user's files, under NVRTC, the macros that they would have under nvcc.

Defining `__GNUC__` or `__NVCC__` outright would mislead the toolkit's headers. So each macro that
the user's files could test is renamed in the sandbox's copy of them, and defined under that name.
A source that could test none is compiled as it stands.
"""

import platform
import re
from collections.abc import Iterable, Sequence

from kbundle.compiler.cuda import directives, macro_table
from kbundle.compiler.cuda.directives import RENAMED
from kbundle.compiler.cuda.macro_table import UNKNOWN, Macro
from kbundle.compiler.sandbox import Sandbox

_NVRTC_ONLY = re.compile(
    r"__cpp_\w+|__EDG\w+|__CUDA_(?:FTZ|PREC_DIV|PREC_SQRT)|__USE_FAST_MATH__|__CUDANVVM__|__RTTI"
    r"|__SIGNED_CHARS__|__ARRAY_OPERATORS|__PLACEMENT_DELETE|__VARIADIC_TEMPLATES"
    r"|__CHAR16_T_AND_CHAR32_T"
)
"""Matches the macros that NVRTC may define. nvcc defines one only if it is in the table."""
_WITH_ARGUMENTS = {
    "__GNUC_PREREQ": "(a, b) ({__GNUC__} * 1000 + {__GNUC_MINOR__} >= (a) * 1000 + (b))",
    "__GLIBC_PREREQ": "(a, b) ({__GLIBC__} * 1000 + {__GLIBC_MINOR__} >= (a) * 1000 + (b))",
    **dict.fromkeys(("INT8_C", "INT16_C", "INT32_C", "UINT8_C", "UINT16_C"), "(n) n"),
    **dict.fromkeys(("INT64_C", "INTMAX_C"), "(n) n##LL"),
    **dict.fromkeys(("UINT64_C", "UINTMAX_C"), "(n) n##ULL"),
    "UINT32_C": "(n) n##U",
}
"""The bodies of the function-like macros that conditions use. The table has no bodies."""
_INSIDE = "__KB_INSIDE"


class HostMacros:
    """The macros for one translation unit, which is made of `texts`."""

    def __init__(self, options: Sequence[str], texts: Sequence[str]) -> None:
        dialect = [o.removeprefix("--std=") for o in ("--std=default", *options) if "--std=" in o]
        is_tabled = dialect[-1] in macro_table.dialects()
        self._is_exact = is_tabled and platform.machine() == "x86_64"
        self._table = dict(macro_table.macros(dialect[-1] if is_tabled else "default"))
        for option in options:
            if option == "--extended-lambda":
                self._table["__CUDACC_EXTENDED_LAMBDA__"] = Macro("1")
                unasked = (n for n, macro in self._table.items() if "functional" in macro.headers)
                self._table |= {name: Macro(self._table[name].value) for name in unasked}
            elif option.startswith("--undefine-macro="):
                self._table.pop(option.partition("=")[2], None)
        self._governing, pasted = directives.governing_names(texts, self._table)
        mentioned = self._governing | directives.reserved_names(texts)
        self._names = {n for n in mentioned if n in self._table or _NVRTC_ONLY.fullmatch(n)}
        # A macro that is an operand or a result of `##` cannot be renamed.
        self._kept = {n for n in self._names & self._table.keys() if any(n in p for p in pasted)}
        self._renamed = self._names - self._kept
        self._late: list[str] = []

    def rename(self, text: str) -> str:
        return directives.renamed(text, self._renamed)

    def opening(self) -> str:
        """Return the definitions of the macros that nvcc has before it reads a source."""
        return "".join(self._define(name) for name in self._brought_by(None))

    @property
    def depends_on_headers(self) -> bool:
        return any(self._table[name].headers for name in self._names & self._table.keys())

    def mount_headers(self, sandbox: Sandbox) -> str:
        """Mount a folder of standard headers that define the macros that they would under nvcc.

        The compiler must search this folder before the stand-ins.
        """
        texts = {header: self._wrapped(header) for header in macro_table.headers()}
        return sandbox.mount_texts("macros", texts)

    def supply(self, undefined: Iterable[str]) -> bool:
        """Define the table's macros that errors report as `undefined`. Return whether any is new.

        A macro is added only after such an error, since a source written for NVRTC may declare that
        name itself.
        """
        known = {n for n in undefined if n in self._table and self._table[n].value != UNKNOWN}
        self._late += (new := sorted(known - self._names - {*self._late}))
        return bool(new)

    def closing(self, headers: Sequence[str]) -> str:
        """Return includes of the implicit `headers`, followed by the macros that `supply` added."""
        lines = [f"#define {_INSIDE}", *(f"#include <{h}>" for h in headers), f"#undef {_INSIDE}"]
        lines += (f"#ifndef {n}\n#define {n} {self._table[n].value}\n#endif" for n in self._late)
        return "\n".join(lines) + "\n"

    def from_host_headers(self, undefined: Iterable[str]) -> list[str]:
        """Return those of the `undefined` names that a host header would define."""
        return [name for name in undefined if name in self._table and self._table[name].headers]

    @property
    def guessed(self) -> list[str]:
        """The macros that can affect a condition, if the table is for another CPU or dialect."""
        return [] if self._is_exact else sorted(self._names & self._governing)

    def _brought_by(self, header: str | None) -> list[str]:
        names = sorted(self._names & self._table.keys())
        return [name for name in names if header in (self._table[name].headers or [None])]

    def _define(self, name: str) -> str:
        value = self._table[name].value
        if name in self._kept:
            return f"#undef {name}\n#define {name} {value}\n" if value != UNKNOWN else ""
        if body := _WITH_ARGUMENTS.get(name):
            body = re.sub(
                r"{(\w+)}", lambda part: macro_table.macros("default")[part[1]].value, body
            )
            return f"#define {RENAMED}{name}{body}\n"
        # NVRTC or a stand-in may define a macro whose value is UNKNOWN. If not, using it fails.
        return f"#define {RENAMED}{name} {name if value == UNKNOWN else value}\n"

    def _wrapped(self, header: str) -> str:
        """Return a header that includes the stand-in for `header`, and then defines its macros.

        An include from inside another stand-in defines nothing, since the real header may not have
        that include.
        """
        once = "".join(
            f"#ifndef __KB_HAS_{name}\n#define __KB_HAS_{name}\n{self._define(name)}#endif\n"
            for name in self._brought_by(header)
        )
        real = f"#include_next <{header}>\n"
        outermost = f"#define {_INSIDE}\n{real}#undef {_INSIDE}\n{once}"
        return f"#ifdef {_INSIDE}\n{real}#else\n{outermost}#endif\n"
