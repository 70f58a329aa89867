"""Describes a call of nvcc or ninja in a form that is equal on every machine."""

from __future__ import annotations

import hashlib
import os
import re

from kbundle.toolkit.roots import PYTHON, TOOLKIT, Roots
from kbundle.toolkit.uncapturable import Uncapturable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping, Sequence

FOLDER_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH", "LIBRARY_PATH")
FLAG_VARIABLES = ("NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS")
_FOLDERS = (
    *("-I", "-L", "-idirafter", "-iquote", "-isystem"),
    *("--include-path", "--library-path", "--system-include"),
)
_OUTPUTS = ("-o", "--output-file", "--output-obj")
_DEPFILES = ("-MF", "--dependency-output")
_MAKES_DEPFILE = {"-MD", "-MMD", "--generate-dependencies-with-compile"}
_DEVICE = re.compile(r"/dev/(?!shm/)|/proc/")
_IGNORED_FLAGS = ("-ccbin", "--compiler-bindir", "-t", "--threads")
"""The flags that are left out of the key. The first two choose the host compiler, which no key
covers, and the others change no code."""
_WITH_VALUE = {*_FOLDERS, *_OUTPUTS, *_DEPFILES, *_IGNORED_FLAGS}
_REFUSED = re.compile(
    r"-|--?(E|M|MM|preprocess|generate-(nonsystem-)?dependencies|dryrun|run|clean(-targets)?|keep"
    r"|keep-dir|save-temps|time|odir|output-directory|optf|options-file)(=.*)?|@.*"
)
"""Matches arguments that take input or leave output in places that the command does not show."""
_SOURCE = re.compile(r"[^-].*\.(a|c|cc|cpp|cu|cubin|cuh|cxx|fatbin|h|hpp|inc|inl|o|ptx)")
_SHARED = re.compile(r"[^-].*\.so(\.\d+)*")
_ABSOLUTE_INCLUDE = re.compile(rb'(#[ \t]*include[ \t]*["<])(/[^">\n]*)')
_PHASE = re.compile(r"--?(cubin|fatbin|ptx)|(-c|--compile|-dc|--device-c)")
_LAUNCHERS = ("ccache", "distcc", "sccache")
_PROGRAMS = re.compile(
    r"(?:.*-)?(?:(?P<nvcc>nvcc)|(?P<cxx>(?:c|g|clang)\+\+)|(?P<cc>cc|gcc|clang)|(?P<ld>ld))"
    r"(?:-[\d.]+)?"
)
_EMBEDDING = ["-m", "tvm_ffi.utils.embed_cubin"]
"""The arguments of the one Python command that a build may run. It reads only the files named."""


class Step:
    """One command of a build."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = [*words]
        while os.path.basename(self.words[0]) in _LAUNCHERS:
            del self.words[0]
        if match := _PROGRAMS.fullmatch(program := os.path.basename(self.words[0])):
            self.tool = str(match.lastgroup).replace("cxx", "c++")
        elif self.words[1:3] == _EMBEDDING:
            self.tool = "python"
        else:
            raise Uncapturable(f"it runs {program}, and kbundle cannot see what that reads")
        self.spelled = [self.tool]
        self.sources: list[str] = []
        self.after: set[str] = set()
        """The outputs of earlier steps that this step reads."""
        self.output = self.depfile = self.target = ""
        """`target` is the output as the command spells it."""
        phase = next(filter(None, map(_PHASE.fullmatch, self.words)), None)
        self.kind = "library" if {"-shared", "--shared"} & {*self.words} else "program"
        """The kind of artifact that this step's output is."""
        if self.tool not in ("nvcc", "c++", "cc") or phase:
            self.kind = (self.tool == "nvcc" and phase and phase[1]) or "object"


class Request:
    """The commands of one build, and their key. Raises Uncapturable.

    The names of the source files are not in the key, since many are generated at random.
    """

    def __init__(
        self,
        commands: Sequence[Sequence[str]],
        folder: str,
        environment: Mapping[str, str],
        toolkits: Sequence[str],
    ) -> None:
        self.folder, self.environment, self.toolkits = folder, environment, toolkits
        self.from_ninja, self.jobs = False, 0
        self.deleted: set[str] = set()
        """The depfiles that the real ninja would not leave behind."""
        self.steps = [Step(words) for words in commands]
        self.flags = [word for step in self.steps for word in step.words[1:]]
        programs = (step.words[0] for step in self.steps if step.tool == "nvcc")
        named = (os.path.dirname(os.path.dirname(path)) for path in programs)
        self.roots = Roots(folder, [*toolkits, *filter(None, named)])
        self.sources: dict[str, str] = {}
        """The label of each source, by path. A source is a file that a command names, or that
        another source includes by its absolute path."""
        self.texts: dict[str, bytes] = {}
        """The content of each source, by label. Absolute paths that it includes are labelled
        too."""
        self._made: dict[str, str] = {}
        for step in self.steps:
            step.spelled += self._spell(step, step.words[1:])
            if not step.output:
                step.output = self._usual_output(step)
                step.spelled += ["-o", self._make(step.output)]
            if not step.depfile and not _MAKES_DEPFILE.isdisjoint(step.words):
                step.depfile = f"{os.path.splitext(step.output)[0]}.d"
        used = {path for step in self.steps for path in step.after}
        kept = [step for step in self.steps if step.kind != "object" or step.output not in used]
        self.outputs, self.kinds = [step.output for step in kept], [step.kind for step in kept]
        if not self.outputs or any(map(_DEVICE.match, self.outputs)):
            raise Uncapturable("it writes no file")
        self.variables = {name: value for name, value in self._variables() if value}
        self.digests = {name: hashlib.sha256(text).hexdigest() for name, text in self.texts.items()}
        whole = ascii([[step.spelled for step in self.steps], self.digests, self.variables])
        self.key = hashlib.sha256(whole.encode()).hexdigest()[:32]

    def changed(self, change: Callable[[str], str]) -> Request:
        """Return a copy of this request, with `change` applied to its folder and to each word."""
        commands = [[*map(change, step.words)] for step in self.steps]
        request = Request(commands, change(self.folder), self.environment, self.toolkits)
        request.from_ninja, request.jobs = self.from_ninja, self.jobs
        return request

    def fact(self, name: str) -> str | None:
        """Return the value of a variable, or for PYTHON, which Python's headers the build gets."""
        return self.roots.python if name == PYTHON else self.environment.get(name)

    def _spell(self, step: Step, words: Sequence[str]) -> Iterator[str]:
        for flag, value in _options(words):
            if flag in _FOLDERS:
                for folder in value.split(",") if step.tool == "nvcc" else [value]:
                    yield from (flag, self.roots.label(folder))
            elif flag in _OUTPUTS:
                step.target, step.output = value, self._absolute(value)
                yield from (flag, self._make(step.output))
            elif flag in _DEPFILES:
                step.depfile = self._absolute(value)
                yield from (flag, self._make(step.depfile))
            elif flag:
                continue
            elif _REFUSED.fullmatch(value):
                raise Uncapturable(f"{step.tool} is given {value}")
            elif value.startswith("-"):
                yield value
            elif (path := self._absolute(value)) in self._made:
                step.after.add(path)
                yield self._made[path]
            elif _SOURCE.fullmatch(value) and os.path.isfile(path):
                step.sources.append(path)
                yield self._read(value)
            else:
                yield self._label(value) if _SHARED.fullmatch(value) else value

    def _read(self, given: str) -> str:
        if (path := self._absolute(given)) in self.sources:
            return self.sources[path]
        name = f"<source {len(self.sources) + 1}>{os.path.splitext(path)[1]}"
        label = self.sources[path] = f"{self.roots.label(os.path.dirname(given))}/{name}"
        with open(path, "rb") as file:
            self.texts[label] = _ABSOLUTE_INCLUDE.sub(self._included, file.read())
        return label

    def _included(self, directive: re.Match[bytes]) -> bytes:
        path = os.fsdecode(directive[2])
        is_own = os.path.isfile(path) and not self.roots.is_given(path)
        return directive[1] + os.fsencode(self._read(path) if is_own else self._label(path))

    def _label(self, path: str) -> str:
        return f"{self.roots.label(os.path.dirname(path))}/{os.path.basename(path)}"

    def _make(self, path: str) -> str:
        label = f"<output {len(self._made) + 1}>{os.path.splitext(path)[1]}"
        return self._made.setdefault(path, label)

    def _usual_output(self, step: Step) -> str:
        is_linked = step.kind in ("library", "program")
        if step.tool != "nvcc" or not (is_linked or len(step.sources) == 1):
            raise Uncapturable(f"{step.tool} is not told where to write")
        if is_linked:
            return self._absolute("a.out")
        stem = os.path.splitext(os.path.basename(step.sources[0]))[0]
        return self._absolute(f"{stem}.{'o' if step.kind == 'object' else step.kind}")

    def _variables(self) -> Iterator[tuple[str, str]]:
        """Yield the variables that add folders or flags, with their paths labelled.

        The toolkit's folders are left out, since a build image lists them and a production image
        does not.
        """
        for name in FOLDER_VARIABLES:
            value = self.environment.get(name)
            folders = (f for f in (value.split(":") if value else ()) if os.path.isdir(f or "."))
            labels = (self.roots.label(folder) for folder in folders)
            yield name, ":".join(label for label in labels if not label.startswith(TOOLKIT))
        for name in FLAG_VARIABLES:
            words = self.environment.get(name, "").split()
            yield name, " ".join(self._spell(Step(["nvcc"]), words))

    def _absolute(self, path: str) -> str:
        """Make a path absolute. The file system resolves any `..`, since it may follow a link."""
        folder, name = os.path.split(os.path.join(self.folder, path))
        return os.path.join(
            (os.path.realpath if ".." in folder else os.path.normpath)(folder), name
        )


def of_call(
    tool: str, program: str, arguments: Sequence[str], toolkits: Sequence[str]
) -> Request | None:
    """Return the request that this process was started with, or None if it is only a query."""
    if tool == "ninja" and [*arguments] != ["--version"]:
        from kbundle.toolkit.ninja import Invocation  # Lazily, to keep calls of nvcc fast.

        ninja = Invocation(arguments, os.getcwd())
        request = Request(ninja.commands, ninja.folder, os.environ, toolkits)
        request.from_ninja, request.jobs, request.deleted = True, ninja.jobs, ninja.deleted
        return request
    if all(flag or (word.startswith("-") and word != "-") for flag, word in _options(arguments)):
        return None
    return Request([[program, *arguments]], os.getcwd(), os.environ, toolkits)


def _options(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each flag that takes a value, with that value. Any other word has an empty flag."""
    rest = iter(words)
    for word in rest:
        flag, equals, value = word.partition("=")
        if flag in _WITH_VALUE:
            yield flag, value if equals else next(rest, "")
        elif word[:2] == "-t" and word[2:].isdigit():
            yield "-t", word[2:]
        elif glued := next((f for f in ("-I", "-L", "-isystem/") if word.startswith(f)), None):
            yield (flag := glued.rstrip("/")), word.removeprefix(flag)
        else:
            yield "", word
