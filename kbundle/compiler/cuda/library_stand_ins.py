"""Makes stand-ins for host libraries' headers, which kernel files often include and never use.

A header that is installed, but that NVRTC cannot parse, is reduced to its directives, so its macros
keep their real values. A header that is absent gets a nearly empty stand-in, which leaves a mark in
the log. Any macro that is tested after that mark, and is undefined, might have come from the
header.
"""

import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kbundle.compiler.cuda import directives, libraries
from kbundle.compiler.cuda.branch_risks import BranchRisk
from kbundle.compiler.sandbox import Sandbox

_MARK = "kbundle-absent"
_MARKED = re.compile(rf"warning.*#warning.* {_MARK} ([\w./+-]+)")
_TOOLKITS = re.compile(
    r"cuda(?!Profiler|_profiler)|cuComplex|(?:crt|cub|nv|thrust)/"
    r"|(?:builtin|device|driver|host|library|surface|texture|vector)_"
)
"""Matches the toolkit's headers. A kernel may use these, so they are never reduced."""


@dataclass(frozen=True)
class StandIns:
    absent: frozenset[str] = frozenset()
    reduced: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.absent or self.reduced)

    def texts(self, folders: Sequence[str] = ()) -> dict[str, str]:
        """Return the text of each stand-in, by name. The headers to reduce are in `folders`."""
        texts = {}
        for header in sorted(self.absent):
            names = ("cuda_runtime.h", *libraries.HOST[header].brings.split())
            texts[header] = "".join(f"#include <{name}>\n" for name in names) + _mark(header)
        for name in (queue := sorted(self.reduced)):
            if name not in texts and (path := find(name, folders)):
                texts[name], included = _reduce(name, Path(path).read_text("latin-1"), folders)
                queue += included
        return texts


def find(name: str, folders: Iterable[str]) -> str | None:
    return next(filter(os.path.isfile, (f"{folder}/{name}" for folder in folders)), None)


def branch_risks(log: str, sandbox: Sandbox) -> list[BranchRisk]:
    """Find the undefined macros that were tested after an absent header was included.

    `log` is from a compile whose sources were rewritten by `directives.reporting`.
    """
    if not (mark := _MARKED.search(log)):
        return []
    tests = directives.undefined_tests(log[mark.start() :])
    if not (names := [*dict.fromkeys(name for path, name in tests if sandbox.holds(path))]):
        return []
    headers = tuple(dict.fromkeys(_MARKED.findall(log)))
    tested = ", ".join(name or "a macro" for name in names)
    cause = f"`#if` took {tested} as undefined, without the header {' or '.join(headers)}"
    fix = "If that header defines any of them, install it"
    return [BranchRisk(cause, fix, headers, tuple(names))]


def _mark(header: str) -> str:
    return f"#warning {_MARK} {header}\n"


def _reduce(name: str, text: str, folders: Sequence[str]) -> tuple[str, list[str]]:
    """Return a header's directives, and the headers that it includes, which need reducing too."""
    lines, included = [], []
    for kind, rest in directives.directives(text):
        line = f"#{kind} {rest}\n"
        if kind == "include" and (header := re.fullmatch(r'[<"](.*)[>"]', rest)):
            near = posixpath.normpath(posixpath.join(posixpath.dirname(name), header[1]))
            own = next((each for each in (near, header[1]) if find(each, folders)), None)
            if own is None:
                line = f"#if __has_include({rest})\n{line}#else\n{_mark(header[1])}#endif\n"
            elif not _TOOLKITS.match(own) and not own.startswith(("..", "/")):
                included.append(own)
        if kind != "pragma" or rest == "once":
            lines.append(line)
    return "".join(lines), included
