"""Writes the small program that wraps a user's source, and assigns its errors to entries."""

import re
from collections.abc import Mapping, Sequence

from kbundle.compiler.cuda.signatures import function_type
from kbundle.compiler.cuda.toolkit import STAND_INS
from kbundle.compiler.jobs import Unit
from kbundle.compiler.sandbox import Sandbox
from kbundle.model.recipe.program import macro_text

NAME, PTX_NAME = "kbundle.cu", "kbundle.ptx"
# CUDA's front end writes `file(line)`, and the host's preprocessor under nvcc `file:line:column`.
_PLACE = r"\S.*?(?:\(\d+\)|:\d+(?::\d+)?): (?:catastrophic |fatal )?"
_DIAGNOSTIC = re.compile(
    rf"^(?={_PLACE}(?:error|warning)|\d+ .*errors? detected|Remark: |In file included "
    r"|[Cc]ompilation terminated|Error limit reached)",
    re.MULTILINE,
)
_ERROR = re.compile(rf"({_PLACE})error[^:]*: (.*)")
_ENTRY = re.compile(r"kbundle-entry-(\d+)")
_MOST_ERRORS = 5
_GENERATED = ("kbundle-entry-", "__nv_name_map")
_TRAIL = re.compile(r" at line \d+ of (?:kbundle-entry-\d+|__nv_name_map)")


def opening(unit: Unit, sandbox: Sandbox) -> str:
    """Return the wrapper's start: the probes, and then the recipe's `defines`.

    The probes come first, so that no macro of the user's can change them.
    """
    probes = f'#include "{sandbox.mount("std", STAND_INS)}/kbundle/probes.h"\n'
    return probes + _defines(dict(unit.program.defines), without=unit.constants)


def closing(unit: Unit, sandbox: Sandbox) -> str:
    """Return the wrapper's end: the macros that vary between candidates, and then the source."""
    swept = _defines({name: macro_text(value) for name, value in unit.constants.items()}, {})
    return f'{swept}#include "{sandbox.path(unit.program.source)}"\n'


def _defines(macros: Mapping[str, str], without: Mapping[str, object]) -> str:
    lines = [f"#define {name} {text}\n" for name, text in macros.items() if name not in without]
    # Both compilers have defined `assert` by now.
    return "".join(lines) + ("#include <assert.h>\n" if "NDEBUG" in macros else "")


def line_of(index: int) -> str:
    """Return a `#line` directive that makes errors on the next line name the entry at `index`."""
    return f'#line 1 "kbundle-entry-{index}"'


def instantiations(entries: Sequence[str]) -> str:
    """Return code that instantiates each entry on its own line, which errors then name.

    An error caused by a name expression does not say which expression it was.
    """
    lines = []
    for index, entry in enumerate(entries):
        lines += [line_of(index), f"using __kbundle_{index} = {function_type(entry)};"]
        if entry.endswith(">"):
            lines[-1] += f" template __global__ decltype({entry}) {entry};"
    return "\n".join(lines) + "\n"


def errors(log: str) -> list[str]:
    """Split a log into its errors, each with its notes and its trail of instantiations."""
    return [block.rstrip() for block in _DIAGNOSTIC.split(log) if _ERROR.match(block)]


def headline(error: str) -> str:
    match = _ERROR.match(error)
    return match[2] if match else error


def place(error: str) -> str:
    match = _ERROR.match(error)
    return match[1].rpartition(": ")[0] if match else ""


def is_deliberate(error: str) -> bool:
    """Whether the error is a `static_assert`, which would fail under any compiler."""
    return headline(error).startswith("static assertion failed")


def names_entry(error: str) -> bool:
    return error.startswith(_GENERATED) or bool(_TRAIL.search(error))


def blame(entries: Sequence[str], log: str, traced: str) -> dict[str, str]:
    """Assign the errors in `log` to entries. Return nothing if any error is the source's own.

    `traced` is the log of the same program with `instantiations` appended.
    """
    real = {headline(error) for error in errors(log)}
    blamed: dict[str, list[str]] = {}
    for error in errors(traced):
        if headline(error) not in real:
            continue
        if not (match := _ENTRY.search(error)):
            return {}
        blamed.setdefault(entries[int(match[1])], []).append(error)
    return {entry: explain(entry, found) for entry, found in blamed.items()}


def explain(entry: str, found: Sequence[str]) -> str:
    """Format an entry's errors, without the generated code that the user never wrote."""
    if not (generated := [error for error in found if error.startswith(_GENERATED)]):
        inside_probes = [error for error in found if "/kbundle/probes.h" in place(error)]
        return not_a_kernel(entry) if inside_probes else _TRAIL.sub("", summary(found))
    if re.search("__kbundle|must be a pointer|non-__global__", cause := headline(generated[0])):
        cause = next((h for h in map(headline, generated) if "overloaded" in h), "")
    if re.search("overloaded|which instance|no instance", cause):
        return (
            f"entry `{entry}`: {cause}. Give a template every argument, "
            f"or pick an overload with a cast such as (void (*)(float*, int)){entry}."
        )
    return f"entry `{entry}`: {cause}." if cause else not_a_kernel(entry)


def summary(found: Sequence[str]) -> str:
    """Join the first few errors, since one missing declaration can cause a hundred."""
    rest = [f"... and {len(found) - _MOST_ERRORS} more."] if len(found) > _MOST_ERRORS else []
    return "\n".join([*found[:_MOST_ERRORS], *rest])


def not_a_kernel(entry: str) -> str:
    return f"entry `{entry}` is not a `__global__` function that this source defines."


def tool_lines(log: str) -> str:
    """Return the tools' own messages, without quoted source, its warnings and its assertions."""
    lines = log.splitlines()
    return "\n".join(
        line
        for line in lines
        if not line.startswith(" ") and not re.match(rf"{_PLACE}warning", line)
        if not (_ERROR.match(line) and re.match("static assertion|#error", headline(line)))
    )
