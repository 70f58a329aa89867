"""Lists the kernels that an `entry` pattern matches, under names that are themselves entries."""

import re
from collections import Counter
from fnmatch import fnmatchcase

from kbundle.compiler.cuda import wrapper
from kbundle.compiler.cuda.batch import Compiler, SourceError, kernel_symbols
from kbundle.compiler.cuda.signatures import plain_name
from kbundle.compiler.jobs import Job, Outcome
from kbundle.model.errors import listing
from kbundle.model.source_info import SourceInfo

_ADDRESS = re.compile(r"&\((?:[\w:]+ )*([\w:]+(?:<[^()]*>)?)\([^()]*\)\)")
"""A function as a template argument, which is demangled with its parameters."""
_LIBRARIES = ("cub::", "thrust::", "cuda::")


def match_pattern(compiler: Compiler, job: Job) -> Outcome:
    """Stops at PTX, so nothing is assembled twice. Raises SourceError."""
    (pattern,), source = job.entries, job.unit.program.source
    if not (attempt := compiler.translate([])).succeeded:
        raise SourceError(wrapper.errors(attempt.log) or [attempt.log])
    spelled = {symbol: _entry(symbol) for symbol in kernel_symbols(attempt.ptx)}
    names = Counter(name for name in spelled.values() if not name.startswith(_LIBRARIES))
    matched = sorted(name for name in names if fnmatchcase(name, pattern))
    overloaded = [name for name in matched if names[name] > 1]
    unnamed = [name for name in matched if re.search(r"^_Z|[{}]", name)]
    if overloaded:
        problem = (
            f"`{pattern}` matches {listing(overloaded)}, which {source} overloads. Narrow the "
            "pattern, and give each overload a table of its own, with an entry such as "
            f"(void (*)(float*, int)){overloaded[0]}."
        )
    elif unnamed:
        problem = (
            f"`{pattern}` matches {unnamed[0]}, which no entry can spell, as with a kernel that "
            "takes a lambda. Narrow the pattern."
        )
    elif not matched:
        problem = f"`{pattern}` matches no kernel of {source}. " + (
            f"It has {listing(sorted(names))}."
            if names
            else "It has none. A template counts only where the source instantiates it."
        )
        # Another target may have a match, so this is an empty answer as well as a rejection.
        return Outcome(compiler.toolchain, source_info=SourceInfo(), rejected={pattern: problem})
    else:
        return Outcome(compiler.toolchain, source_info=SourceInfo(entries=tuple(matched)))
    return Outcome(compiler.toolchain, rejected={pattern: problem})


def _entry(symbol: str) -> str:
    """`void ns::scale<float, 4>(float*)` gives `ns::scale<float, 4>`."""
    name, depth = _ADDRESS.sub(r"&\1", plain_name(symbol).removeprefix("void ")), 0
    for position in reversed(range(len(name))):
        if name[position] == ")":
            depth += 1
        elif name[position] == "(":
            depth -= 1
        if depth == 0:
            return name[:position] if name.endswith(")") else name
    return name
