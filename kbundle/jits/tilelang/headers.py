"""Finds the headers that a kernel's CUDA C++ may include, other than the toolkit's.

No compiler is run. Every `#include` is followed, even one under a false condition.
"""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path

from kbundle.jits.traced import option_inputs
from kbundle.model.builds import hidden
from kbundle.model.encoding import digest

_INCLUDE = re.compile(rb'(?:#[ \t]*include(?:_next)?|__has_include\s*\()[ \t]*([<"]?)([^>"\s]*)')
_PATH_FLAG = re.compile(
    r"(-I|--include-path|-isystem|--system-include|-include|--pre-include)=?(.*)"
)
_FORCED = ("-include", "--pre-include")
OWN = "TileLang's headers"


class Unfollowable(Exception):
    """An `#include` names its file through a macro, so the file is unknown."""


def without_paths(flags: Iterable[str]) -> tuple[list[str], dict[str, str]]:
    """Replace each path in `flags` with a name such as `<0>`. Also returns each name's path."""
    plain, files, rest = [], dict[str, str](), iter(flags)
    for flag in rest:
        if not (match := _PATH_FLAG.fullmatch(flag)):
            plain.append(flag)
            continue
        for path in (match[2] or next(rest, "")).split(","):
            is_searched = match[1] in _FORCED and not os.path.exists(path)
            files[name := f"<{len(files)}>"] = path if is_searched else os.path.abspath(path)
            plain += [match[1], name]
    return plain, files


def included(source: str, flags: Sequence[str], files: Mapping[str, str]) -> dict[str, str]:
    """Return each header's path, by a name that is the same everywhere. Raises Unfollowable."""
    from tilelang import env

    paths = {name: flag for flag, name in pairwise(flags) if name in files}
    folders = {f"{OWN} 0": env.TILELANG_TEMPLATE_PATH, f"{OWN} 1": env.CUTLASS_INCLUDE_DIR}
    folders |= {name: files[name] for name, flag in paths.items() if flag not in _FORCED}
    found: dict[str, str] = {}
    waiting = [("", "", *each) for each in _includes(source.encode())]
    waiting += [(name, "", "<", files[name]) for name, flag in paths.items() if flag in _FORCED]
    searched: set[tuple[str, ...]] = set()
    while waiting:
        by, beside, quote, spelling = waiting.pop()
        if not (quote or by.startswith(OWN)):
            raise Unfollowable(f"it includes the macro {spelling}, so its headers are not known.")
        near = {f"{by}/..": os.path.dirname(beside)} if quote == '"' and beside else {}
        if not quote or (search := (*near.values(), spelling)) in searched:
            continue
        searched.add(search)
        for root, folder in (near | folders).items():
            if os.path.isfile(path := os.path.join(folder, spelling)):
                name = os.path.normpath(os.path.join(root, spelling))
                name = by if files.get(by) == path else name
                if name not in found:
                    found[name] = path
                    waiting += [(name, path, *each) for each in _read(path)[1]]
    return found


def digests(found: Mapping[str, str]) -> dict[str, str]:
    """Return a digest for each of the user's headers, and one for all of TileLang's together."""
    each = {name: _read(path)[0] for name, path in sorted(found.items())}
    own = [each.pop(name) for name in [*each] if name.startswith(OWN)]
    return {OWN: digest(own), **each}


def labelled(digests: Mapping[str, str]) -> dict[str, str]:
    """Label headers' digests as inputs of a build. Files with the same name share a label."""
    found = defaultdict(list)
    for name, value in digests.items():
        label = f"the header {os.path.basename(name)}" if "/" in name else "a forced header"
        found["a header of TileLang's" if name == OWN else label].append((name, value))
    return {label: hidden(values) for label, values in found.items()}


def flag_inputs(flags: Sequence[str]) -> dict[str, str]:
    """Label the flags from `without_paths` as inputs of a build. Their order is an input too."""
    each = option_inputs(flag for flag in flags if not flag.startswith("<"))
    return {**each, "the list of flags": hidden(flags)}


def directives(source: str) -> str:
    """Return a source's include directives, which are all that `included` needs of it."""
    return "\n".join(match[0].decode() for match in _INCLUDE.finditer(source.encode()))


def _read(path: str) -> tuple[str, list[tuple[str, str]]]:
    status = os.stat(path)
    return _parsed(path, status.st_mtime_ns, status.st_ctime_ns, status.st_size)


@cache
def _parsed(path: str, *state: int) -> tuple[str, list[tuple[str, str]]]:
    return hashlib.sha256(data := Path(path).read_bytes()).hexdigest(), [*_includes(data)]


def _includes(text: bytes) -> Iterator[tuple[str, str]]:
    return ((match[1].decode(), os.fsdecode(match[2])) for match in _INCLUDE.finditer(text))
