"""Reads and rewrites the preprocessor's directives in a text. Rewriting keeps line numbers.

Reading finds the macros that a text might test, and may find too many. Only the preprocessor knows
which are really tested, and it reports those in the warnings that `reporting` provokes.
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
    """The text after the directive's name, joined into one line and without comments."""


def _directive(match: re.Match[str]) -> Directive:
    rest = _GAP.sub(lambda gap: gap[1] or " ", re.sub(r"\\\r?\n", "", match["rest"]))
    return Directive(match["name"], rest.strip())


@lru_cache(maxsize=4096)
def directives(text: str) -> list[Directive]:
    return [_directive(match) for match in _DIRECTIVE.finditer(text) if match["name"]]


def governing_names(texts: Iterable[str], known: Collection[str]) -> tuple[set[str], set[str]]:
    """Return two sets of names that can affect the texts' conditions.

    The first has each name that the texts define or undefine, and each that a condition can reach
    through macros. The second has the names that a condition could build with `##`, among those
    that the texts define and those in `known`.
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
    """Return the names that can be made by joining two or more of `words`."""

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
    """Rewrite a text so that the compiler warns of every undefined macro that it tests.

    Compilers can already warn of `#if X`. This extends that to `defined X` and `#ifdef X`.
    """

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
    """Whether an `#ifndef` and the `#define` after it are an include guard.

    Further down a file, the same two lines may be a default for a library's macro.
    """
    test, defined = _directive(match), _GUARD.match(text, match.end())
    if not defined or defined[1] != test.rest:
        return False
    return test == directives(text)[0] or bool(_GUARD_NAME.fullmatch(test.rest))


def always_opened(text: str, identity: str) -> str:
    """Rewrite a header so that the compiler opens it at every `#include`.

    The result has neither `#pragma once` nor a guard that the compiler would recognize. A macro
    named after `identity` does the work of `#pragma once`.
    """
    once = f"{RENAMED}once_{identity}"

    def rewritten(match: re.Match[str]) -> str:
        if match["name"] != "pragma" or _directive(match).rest != "once":
            return match[0]
        return f"#define {once}" + "\n" * match[0].count("\n")

    body = _DIRECTIVE.sub(rewritten, text)
    return f"#ifndef {once}\n#line 1\n{body}\n\n#endif\n#undef {RENAMED}\n"


def undefined_tests(log: str) -> Iterator[tuple[str, str]]:
    """Yield the file and the macro of each warning in `log` about an undefined macro."""
    for path, one, other in _UNDEFINED.findall(log):
        yield path, (one or other).removeprefix(_TESTED).removeprefix(RENAMED)


def as_written(log: str) -> str:
    """Restore the original names of the macros in a compiler's log."""
    return log.replace(_TESTED, "").replace(RENAMED, "")
