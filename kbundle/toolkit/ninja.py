"""Reads the commands out of a ninja file, for the simple kind that a JIT writes."""

from __future__ import annotations

import os
import re
import shlex

from kbundle.toolkit.uncapturable import Uncapturable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

_CONTINUED = re.compile(r"(\$\$)|\$\n *")
_ESCAPE = re.compile(r"\$(?:([ :$])|\{([\w.-]+)\}|([\w-]+))")
_PATH = re.compile(r"(?:\$.|[^$ :])+|:")
_QUOTED = r"""\\.|'[^']*'|"(?:[^"\\$`]|\\.)*\""""
_WORD = re.compile(rf"""(?:[^\s'"\\;&|<>$`*?()~#]+|{_QUOTED})+""")
_OPTION = re.compile(r"-([Cfjkl])(.*)|-v|--verbose|--quiet")


class Invocation:
    """One call of ninja. Raises Uncapturable."""

    def __init__(self, arguments: Sequence[str], folder: str) -> None:
        options, targets, rest = {}, [], iter(arguments)
        for word in rest:
            if not word.startswith("-"):
                targets.append(word)
            elif not (match := _OPTION.fullmatch(word)):
                raise Uncapturable(f"ninja is given {word}")
            elif match[1]:
                options[match[1]] = match[2] or next(rest, "")
        self.folder = os.path.realpath(os.path.join(folder, options.get("C", "")))
        self.jobs = int(jobs) if (jobs := options.get("j", "")).isdigit() else 0
        try:
            with open(os.path.join(self.folder, options.get("f", "build.ninja")), "rb") as file:
                parsed = _File(os.fsdecode(file.read()))
            self.commands = parsed.commands(targets)
            self.deleted = {os.path.join(self.folder, path) for path in parsed.deleted_depfiles()}
        except (OSError, LookupError, ValueError, RecursionError) as error:
            raise Uncapturable(f"its ninja file cannot be read ({error})") from None


class _Edge:
    def __init__(self, paths: list[str], variables: dict[str, str]) -> None:
        colon = paths.index(":")
        self.outputs, self.rule, self.inputs = paths[:colon], paths[colon + 1], paths[colon + 2 :]
        self.variables = variables


class _File:
    def __init__(self, text: str) -> None:
        self._variables: dict[str, str] = {}
        self._rules: dict[str, dict[str, str]] = {}
        self._edges: dict[str, _Edge] = {}
        self._defaults: list[str] = []
        block, is_rule = self._variables, False
        for line in _CONTINUED.sub(r"\1", text).split("\n"):
            keyword, _, rest = line.lstrip().partition(" ")
            if not keyword or keyword.startswith("#"):
                continue
            if not line.startswith(" "):
                block, is_rule = {}, keyword == "rule"
                if is_rule:
                    self._rules[rest.strip()] = block
                elif keyword == "build":
                    edge = _Edge(self._paths(rest), block)
                    self._edges |= dict.fromkeys(edge.outputs, edge)
                elif keyword == "default":
                    self._defaults += self._paths(rest)
                elif keyword in ("include", "subninja"):
                    raise Uncapturable(f"its ninja file has `{keyword}`")
                elif keyword != "pool":
                    block = self._variables
                if block is not self._variables:
                    continue
            name, value = line.split("=", 1)
            block[name.strip()] = value.lstrip() if is_rule else self._expanded(value.lstrip())

    def commands(self, targets: Sequence[str]) -> list[list[str]]:
        """Return the commands that build these targets, each after those that make its inputs."""
        ordered: dict[_Edge, None] = {}

        def visit(edge: _Edge) -> None:
            if edge not in ordered:
                for path in filter(self._edges.__contains__, edge.inputs):
                    visit(self._edges[path])
                ordered[edge] = None

        for target in targets or self._defaults or self._edges:
            visit(self._edges[os.path.normpath(target)])
        return [_words(self._value(edge, "command")) for edge in ordered if edge.rule != "phony"]

    def deleted_depfiles(self) -> list[str]:
        """Return the depfiles that ninja would move into its log, where no program sees them."""
        edges = (edge for edge in self._edges.values() if edge.rule != "phony")
        return [self._value(edge, "depfile") for edge in edges if self._value(edge, "deps")]

    def _value(self, edge: _Edge, name: str) -> str:
        if name in ("in", "out"):
            paths = [*(edge.inputs if name == "in" else edge.outputs), "|"]
            return shlex.join(paths[: next(n for n, p in enumerate(paths) if p.startswith("|"))])
        if name in edge.variables:
            return edge.variables[name]
        if "rspfile" in (rule := self._rules[edge.rule]):
            raise Uncapturable("its ninja file has `rspfile`")
        if name in rule:
            return _substituted(rule[name], lambda inner: self._value(edge, inner))
        return self._variables.get(name, "")

    def _paths(self, text: str) -> list[str]:
        return [os.path.normpath(self._expanded(path)) for path in _PATH.findall(text)]

    def _expanded(self, text: str) -> str:
        return _substituted(text, lambda name: self._variables.get(name, ""))


def _substituted(text: str, value_of: Callable[[str], str]) -> str:
    return _ESCAPE.sub(lambda match: match[1] or value_of(match[2] or match[3]), text)


def _words(command: str) -> list[str]:
    if syntax := _WORD.sub("", command).split():
        raise Uncapturable(f"a command in its ninja file needs a shell for `{syntax[0]}`")
    if not (words := _WORD.findall(command)):
        raise Uncapturable("its ninja file has an empty command")
    return [shlex.split(word)[0] if {*word} & {*"'\"\\"} else word for word in words]
