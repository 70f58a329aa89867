"""Finds the names that a function's text reads. It may find too many, but never too few.

A regular expression is used, since parsing and walking a large kernel takes ten times as long.
Bytecode would not work: it lacks the annotations and dead branches that Triton visits, and ignores
an updated `src`.
"""

import ast
import re
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

Attributes = dict[str, "Attributes"]
"""What is read of a value: `a.b.c` gives {"b": {"c": {WHOLE: {}}}} for `a`."""
WHOLE = ""
"""The key that says that the value itself is used."""

_DOTTED = r"[^\W\d]\w*+(?:\.\w++)*+"
_STRING = r"""(?s:"{3}(?:\\.|.)*?"{3}|'{3}(?:\\.|.)*?'{3}|"(?:\\.|[^"])*+"|'(?:\\.|[^'])*+')"""
_TOKEN = re.compile(
    rf"""[^\w\#"'(,.]*+(?:
        ((?i:rf|fr?){_STRING}) | (?i:br|rb|[bru])?{_STRING} | ({_DOTTED})
        | [(,](?:\s++|\#.*+)*+(?:\w++\ *+=(?!=))?  # A keyword argument is no read.
        | \#.*+ | [.\d]\w*+
    )""",
    re.VERBOSE,
)


@lru_cache(maxsize=1024)
def names_read(source: str) -> Attributes:
    """Return the dotted names that a `def` reads, local or not, as a tree in sorted order."""
    dotted: set[str] = set()
    for formatted, name in set(_TOKEN.findall(source, source.index("("))):
        dotted.update(_in_fields(formatted) if formatted else [name])
    tree: Attributes = {}
    for name in sorted(dotted - {""}):
        branch = tree
        for part in (*name.split("."), WHOLE):
            branch = branch.setdefault(part, {})
    return tree


def _in_fields(formatted: str) -> list[str]:
    return re.findall(rf"(?<![\w.]){_DOTTED}", " ".join(re.findall(r"\{[^}]*", formatted)))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@lru_cache(maxsize=1024)
def unbound_reads(source: str) -> tuple[set[str], set[str]]:
    """Return the names that the signature reads, and those the body may read before binding.

    Python would refuse the second kind, but Triton takes a global for any name not yet bound.
    """
    function = ast.parse(source).body[0]
    assert isinstance(function, ast.FunctionDef)
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    unbound: set[str] = set()
    _run(function.body, parameters, unbound)
    return _names(function.args, ast.Load), unbound


def _run(block: list[ast.stmt], bound: set[str], unbound: set[str]) -> set[str]:
    """Return the names that are surely bound after `block`, and add to `unbound` on the way."""
    for statement in block:
        match statement:
            case ast.If(test, body, otherwise):
                unbound |= _names(test, ast.Load) - bound
                bound = _run(body, bound, unbound) & _run(otherwise, bound, unbound)
            case ast.For(target, steps, body, []):
                unbound |= _names(steps, ast.Load) - bound
                _run(body, bound | _names(target, ast.Store), unbound)
            case ast.While(test, body, []):
                unbound |= _names(test, ast.Load) - bound
                _run(body, bound, unbound)
            case ast.Assign([target], _) | ast.AnnAssign(target, _, ast.expr()):
                unbound |= _names(statement, ast.Load) - bound
                bound = bound | _names(target, ast.Store)
            case _:
                unbound |= _names(statement, ast.expr_context) - bound
    return bound


def _names(tree: ast.AST, context: type) -> set[str]:
    return {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, context)}
