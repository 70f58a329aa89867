"""The small program that wraps a user's source, and what its error messages say of each entry."""

import re
from collections.abc import Sequence

from kbundle.compiler.cuda.signatures import PROBE_TEMPLATES, function_type
from kbundle.compiler.jobs import Unit
from kbundle.compiler.sandbox import Sandbox
from kbundle.model.recipe.kernels import macro_text

NAME = "kbundle.cu"
_DIAGNOSTIC = re.compile(
    r"^(?=\S.*?\(\d+\): (?:catastrophic )?(?:error|warning)|\d+ .*errors? detected)", re.MULTILINE
)
_ERROR = re.compile(r"\S.*?\(\d+\): (?:catastrophic )?error[^:]*: (.*)")
_ENTRY = re.compile(r"kbundle-entry-(\d+)")


def wrapper(unit: Unit, sandbox: Sandbox) -> str:
    """The probes come first, where no macro of the user's can reach them."""
    macros = {**dict(unit.program.defines), **{n: macro_text(v) for n, v in unit.constants.items()}}
    return "\n".join(
        [
            PROBE_TEMPLATES,
            *(f"#define {name} {text}" for name, text in macros.items()),
            f'#include "{sandbox.path(unit.program.source)}"',
            "",
        ]
    )


def instantiations(entries: Sequence[str]) -> str:
    """Each entry on a line of its own, which the compiler then names in its errors.

    Errors that come of a name expression say nothing of which one it was.
    """
    lines = []
    for index, entry in enumerate(entries):
        lines += [
            f'#line 1 "kbundle-entry-{index}"',
            f"using __kbundle_{index} = {function_type(entry)};",
        ]
        if entry.endswith(">"):
            lines[-1] += f" template __global__ decltype({entry}) {entry};"
    return "\n".join(lines) + "\n"


def errors(log: str) -> list[str]:
    """A log's errors, each with its notes and its trail of instantiations."""
    return [block.rstrip() for block in _DIAGNOSTIC.split(log) if _ERROR.match(block)]


def headline(error: str) -> str:
    match = _ERROR.match(error)
    return match[1] if match else error


def blame(entries: Sequence[str], log: str, traced: str) -> dict[str, str]:
    """Share out the errors of `log`, given the log of the same program with `instantiations`.

    Empty if any of them is the source's own.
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
    """Errors, without the generated code that the user never wrote."""
    if found[0].startswith(("kbundle-entry-", "__nv_name_map")):
        message = f"entry `{entry}`: {headline(found[0])}."
        if "overloaded" in message or "which instance" in message:
            message += (
                " Give every template argument, or pick an overload with a cast such as "
                f"(void (*)(float*, int)){entry}."
            )
        return message
    return re.sub(r" at line \d+ of kbundle-entry-\d+", "", "\n".join(found))
