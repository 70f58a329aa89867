"""Rewrites a translation unit for NVRTC, so that it takes the same `#if` branches as under nvcc."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain

from kbundle.compiler.cuda import (
    directives,
    libraries,
    library_stand_ins,
    macro_table,
    user_files,
    wrapper,
)
from kbundle.compiler.cuda.branch_risks import BranchRisk
from kbundle.compiler.cuda.library_stand_ins import StandIns, find
from kbundle.compiler.cuda.macros import HostMacros
from kbundle.compiler.cuda.toolkit import STAND_INS
from kbundle.compiler.jobs import Unit
from kbundle.compiler.sandbox import Sandbox
from kbundle.model.encoding import digest
from kbundle.model.errors import listing

_POP_MACRO = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+(?=pop_macro\b)", re.MULTILINE)
"""Matches `#pragma pop_macro`. NVRTC would ignore it, so it is turned into an error."""
_HOST_HEADER = re.compile(
    r"\w+$|(?:bits|experimental|ext|linux|sys)/"
    r"|(?:\w+intrin|complex|ctype|cxxabi|endian|errno|features|fenv|omp|pthread|stdarg|unistd)\.h$"
)
_USE_NVCC = "To be sure of nvcc's branch, compile with nvcc"


class NvrtcSource:
    def __init__(
        self, unit: Unit, sandbox: Sandbox, installed: Sequence[str], stand_ins: StandIns
    ) -> None:
        """`installed` lists the toolkit's include folders, followed by the folder of the wheels."""
        self._sandbox, self._installed, self._absent = sandbox, installed, stand_ins.absent
        self._own = user_files.texts(sandbox, installed)
        opening, self._closing = wrapper.opening(unit, sandbox), wrapper.closing(unit, sandbox)
        made_up = stand_ins.texts(installed)
        self.reduced = sorted(made_up.keys() - stand_ins.absent)
        """The installed headers that were read and reduced to their directives."""
        self._wrapper = [opening, self._closing]
        texts = [*self._wrapper, *self._own.values(), *made_up.values()]
        self.macros = HostMacros(unit.program.options, texts)
        # NVRTC mistakes `link/../a.h` for `a.h` when it skips headers that it has already read.
        lines = (each.rest for text in texts for each in directives.directives(text))
        self._may_confuse_files = bool(sandbox.snapshot.links) and any(
            re.search(r"\.\./|/\.\.", line) for line in chain(unit.program.include, lines)
        )
        self.reports = bool(stand_ins) or self.macros.depends_on_headers
        """Whether the compiler must warn of each undefined macro tested, for `branch_risks`."""
        self.opening = self.macros.opening() + self._rewrite(opening)
        self.folders = [*map(sandbox.path, unit.program.include)]
        if self.macros.depends_on_headers:
            self.folders.append(self.macros.mount_headers(sandbox))
        self.folders.append(sandbox.mount("std", STAND_INS))
        if stand_ins:
            renamed = {name: self.macros.rename(text) for name, text in made_up.items()}
            self.folders.append(sandbox.mount_texts("unused", renamed))
        self.folders += installed

    def closing(self, implicit: Sequence[str], epilogue: str) -> str:
        return self.macros.closing(implicit) + self._rewrite(self._closing + epilogue)

    def show(self) -> None:
        """Write the rewritten text of the user's files into the sandbox."""
        texts = {path: self._rewrite(text) for path, text in self._own.items()}
        if self._may_confuse_files:
            for path, text in texts.items():
                identity = digest(repr(self._sandbox.snapshot.found[path].inode))[:12]
                texts[path] = directives.always_opened(text, identity)
        user_files.show(self._sandbox, texts)

    def branch_risks(self, log: str) -> list[BranchRisk]:
        return [*library_stand_ins.branch_risks(log, self._sandbox), *self._macro_risks(log)]

    def _rewrite(self, text: str) -> str:
        text = self.macros.rename(text)
        if "pop_macro" in text:
            text = _POP_MACRO.sub("#error ", text)
        return directives.reporting(text) if self.reports else text

    def _macro_risks(self, log: str) -> Iterator[BranchRisk]:
        if guessed := self.macros.guessed:
            cause = f"{listing(guessed)} may differ on this processor or with this -std"
            yield BranchRisk(cause, _USE_NVCC)
        tests = directives.undefined_tests(log)
        undefined = dict.fromkeys(name for path, name in tests if self._sandbox.holds(path))
        names = self.macros.from_host_headers(undefined)
        if names and (header := self._untabled_header()):
            yield BranchRisk(
                f"`#if` took {', '.join(names)} as undefined, which {header} may bring under nvcc",
                "Include the standard header that defines it first, or compile with nvcc",
            )
        for name in sorted(set(self._sandbox.tried_in(self._installed[-1])) - self._absent):
            is_host_header = _HOST_HEADER.match(name) or libraries.owner(name)
            if is_host_header and not find(name, self._installed) and name in self._named():
                cause = f"`__has_include` did not find {name}"
                yield BranchRisk(cause, _USE_NVCC, (name,), always_reported=False)

    def _untabled_header(self) -> str | None:
        """Name a toolkit header that the source includes, and whose macros are not in the table."""
        for name in sorted(self._named() - {*macro_table.headers(), *self.reduced}):
            if find(name, self._installed):
                return name
        files = [path for path, found in self._sandbox.snapshot.found.items() if found.data]
        return "the toolkit's folder in `include`" if len(files) > len(self._own) else None

    def _named(self) -> set[str]:
        """Return everything that looks like a header's name in the directives that were read."""
        read = {data.decode("latin-1") for data in self._sandbox.texts()}
        own = {*self._own.values()}
        texts = [t for t in read if t.removeprefix(user_files.BYTE_ORDER_MARK) in own]
        lines = (d.rest for text in (*self._wrapper, *texts) for d in directives.directives(text))
        return {*re.findall(r'[<"]([\w./+-]+)[>"]', " ".join(lines))}
