"""Reads and rewrites the preprocessor's directives in a text. Rewriting renumbers no line.

Reading finds what a text might test, and errs toward too much. What it does test is for the
preprocessor to say, in the warnings that `reporting` provokes.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cache, lru_cache
from typing import NamedTuple

RENAMED = "__kb_"
_TESTED = "__kb_tested_"
_COMMENT = r"//(?:\\\r?\n|[^\n])*|/\*.*?\*/"
_LITERAL = (
    r'(?<!\w)(?:u8|[uUL])?R"(?P<end>[^\s(]*)\(.*?\)(?P=end)"|"(?:\\.|[^"\\\n])*"'
    r"|(?<!\w)\d(?:'?[\w.])*|'(?:\\.|[^'\\\n])*'"
)
_HEADER = r"(?:#[ \t]*|__has_)include(?:_next)?[ \t(]*<[^>\n]*>"
_TOKEN = re.compile(rf"{_COMMENT}|{_LITERAL}|{_HEADER}|\w+", re.DOTALL)
_SPACE = r"(?:[ \t\f]|/\*(?:[^*]|\*(?!/))*\*/)"
_DIRECTIVE = re.compile(
    rf"^{_SPACE}*+#{_SPACE}*+(?P<name>\w+)(?P<rest>(?:\\\r?\n|{_COMMENT}|"
    rf'"(?:\\.|[^"\\\n])*"|[^\n])*+)|{_COMMENT}|{_LITERAL}',
    re.DOTALL | re.MULTILINE,
)
_GAP = re.compile(rf"({_LITERAL})|{_COMMENT}", re.DOTALL)
_DEFINED = re.compile(
    rf"{_LITERAL}|(?<![\w.])(?<!->|::)defined\b\s*(?P<open>\()?\s*"
    r"(?P<name>\w+(?:\s*##\s*\w+)*)(?(open)\s*\))"
)
_GUARD = re.compile(r"[^\n]*\s*#[ \t]*define[ \t]+(\w+)[ \t\r]*(?://[^\n]*)?\n(?!\s*#\s*endif)")
_GUARD_NAME = re.compile(r"(?i).*_(?:cuh|h|hh|hpp|hxx|inl|included)_*")
_SILENCING = re.compile(r"\bsystem_header\b|ignored\s*\"-Wundef\"|diag_suppress\b.*\b193\b")
_CONDITIONS = ("if", "elif", "ifdef", "ifndef", "elifdef", "elifndef")
_UNDEFINED = re.compile(
    r"^(\S.*?)(?:\(\d+\)|:\d+:\d+): warning[^:]*: "
    r'(?:zero used for undefined preprocessing identifier "(\w*)"|["\'](\w+)["\'] is not defined)',
    re.MULTILINE,
)


class Directive(NamedTuple):
    name: str
    rest: str
    """On one line, with no comment."""


def _directive(match: re.Match[str]) -> Directive:
    rest = _GAP.sub(lambda gap: gap[1] or " ", re.sub(r"\\\r?\n", "", match["rest"]))
    return Directive(match["name"], rest.strip())


@lru_cache(maxsize=4096)
def directives(text: str) -> list[Directive]:
    return [_directive(match) for match in _DIRECTIVE.finditer(text) if match["name"]]


def governing_names(texts: Iterable[str], known: Collection[str]) -> tuple[set[str], set[str]]:
    """The names that the texts define or undefine, and all that a condition of theirs can reach.

    And apart, those of its own names and of the `known` that it could paste together.
    """
    bodies: dict[str, list[str]] = {}
    pending: list[str] = []
    for name, rest in (each for text in texts for each in directives(text)):
        if name in _CONDITIONS:
            pending.append(rest)
        elif name in ("define", "undef") and (macro := re.match(r"\w+", rest)):
            bodies.setdefault(macro[0], []).append(rest)
    reached, pasted, pastes = set[str](), set[str](), False
    while pending:
        pastes = pastes or any("##" in line for line in pending)
        words = reached | {*re.findall(r"\w+", " ".join(pending))}
        pasted = _spelled((*known, *bodies), words) if pastes else pasted
        new = (words | pasted) - reached
        reached |= new
        pending = [body for name in new for body in bodies.get(name, ())]
    return reached | bodies.keys(), pasted


def _spelled(names: Iterable[str], words: Collection[str]) -> set[str]:
    """The names that two or more of these words spell."""

    @cache
    def splits(name: str) -> bool:
        rests = (name[at:] for at in range(1, len(name)) if name[:at] in words)
        return any(rest in words or splits(rest) for rest in rests)

    return {*filter(splits, names)}


def renamed(text: str, names: Collection[str]) -> str:
    present = _words(text).intersection(names)
    return _renamed(text, present) if present else text


@lru_cache(maxsize=4096)
def _renamed(text: str, names: frozenset[str]) -> str:
    return _TOKEN.sub(lambda token: RENAMED + token[0] if token[0] in names else token[0], text)


@lru_cache(maxsize=4096)
def _words(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text))


def reserved_names(texts: Iterable[str]) -> set[str]:
    return {word for text in texts for word in _words(text) if word[0] == "_"}


@lru_cache(maxsize=4096)
def reporting(text: str) -> str:
    """Compilers can warn of an undefined name in `#if X`. This extends that to `defined X`."""

    def rewritten(match: re.Match[str]) -> str:
        if match["name"] == "pragma" and _SILENCING.search(_directive(match).rest):
            return "\n" * match[0].count("\n")
        if match["name"] not in (*_CONDITIONS, "define"):
            return match[0]
        name, rest = _directive(match)
        if name.endswith("def"):
            if _is_guard(text, match) or not (macro := re.match(r"\w+", rest)):
                return match[0]
            rest = f"{'!' * name.endswith('ndef')}defined {macro[0]}"
            name = name.removesuffix("def").removesuffix("n")
        tested = _TESTED + "##" * (name == "define")
        warning = rf"(defined(\g<name>) ? 1 : {tested}\g<name>)"
        new = _DEFINED.sub(lambda test: test.expand(warning) if test["name"] else test[0], rest)
        return f"#{name} {new}" + "\n" * match[0].count("\n") if new != rest else match[0]

    return _DIRECTIVE.sub(rewritten, text)


def _is_guard(text: str, match: re.Match[str]) -> bool:
    """Further down a file, the same two lines may be a default for a library's macro."""
    test, defined = _directive(match), _GUARD.match(text, match.end())
    if not defined or defined[1] != test.rest:
        return False
    return test == directives(text)[0] or bool(_GUARD_NAME.fullmatch(test.rest))


def always_opened(text: str, identity: str) -> str:
    """With neither `#pragma once` nor a guard by which a compiler could skip the file unread."""
    once = f"{RENAMED}once_{identity}"

    def rewritten(match: re.Match[str]) -> str:
        if match["name"] != "pragma" or _directive(match).rest != "once":
            return match[0]
        return f"#define {once}" + "\n" * match[0].count("\n")

    body = _DIRECTIVE.sub(rewritten, text)
    return f"#ifndef {once}\n#line 1\n{body}\n\n#endif\n#undef {RENAMED}\n"


def undefined_tests(log: str) -> Iterator[tuple[str, str]]:
    """The file and the name in each of those warnings."""
    for path, one, other in _UNDEFINED.findall(log):
        yield path, (one or other).removeprefix(_TESTED).removeprefix(RENAMED)


def as_written(log: str) -> str:
    return log.replace(_TESTED, "").replace(RENAMED, "")
