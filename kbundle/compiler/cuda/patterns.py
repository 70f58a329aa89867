"""Lists the kernels that an `entry` pattern matches. Each name in the list is a valid `entry`."""

import re
from collections import Counter
from fnmatch import fnmatchcase

from kbundle.compiler.cuda.ptx import kernel_symbols
from kbundle.compiler.cuda.signatures import entry_name
from kbundle.compiler.jobs import Job, Outcome, Toolchain
from kbundle.model.errors import listing
from kbundle.model.source_info import SourceInfo

_LIBRARIES = ("cub::", "thrust::", "cuda::")


def listed_kernels(ptx: str) -> dict[str, str]:
    """Return the name of each of the user's own kernels, by symbol."""
    names = {symbol: entry_name(symbol) for symbol in kernel_symbols(ptx)}
    return {symbol: name for symbol, name in names.items() if not name.startswith(_LIBRARIES)}


def is_spellable(name: str) -> bool:
    """Whether C++ can refer to the kernel by this name. It cannot if the name holds a lambda."""
    return not re.search(r"^_Z|[{}]", name)


def match_pattern(ptx: str, job: Job, toolchain: Toolchain) -> Outcome:
    (pattern,), source = job.entries, job.unit.program.source
    names = Counter(listed_kernels(ptx).values())
    matched = sorted(name for name in names if fnmatchcase(name, pattern))
    overloaded = [name for name in matched if names[name] > 1]
    unnamed = [name for name in matched if not is_spellable(name)]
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
        return Outcome(toolchain, source_info=SourceInfo(), rejected={pattern: problem})
    else:
        return Outcome(toolchain, source_info=SourceInfo(entries=tuple(matched)))
    return Outcome(toolchain, rejected={pattern: problem})
