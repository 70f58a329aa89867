"""Follows `import` statements to the user's own files, without running any."""

import ast
import posixpath
from collections.abc import Iterable

from kbundle.compiler.source_files import tidied
from kbundle.model.recipe import Program


def import_roots(program: Program) -> list[str]:
    """Return the folders that are searched for a Python source's imports."""
    return list(dict.fromkeys([posixpath.dirname(program.source) or ".", *program.include, "."]))


def names_module(source: str) -> bool:
    return not source.endswith(".py") and all(map(str.isidentifier, source.split(".")))


def files_of(module: str, folders: Iterable[str]) -> list[str]:
    """Return the paths that importing `module` from `folders` would run, if they existed."""
    parts = [part for part in module.split(".") if part]
    stems = ("/".join([f, *parts[:n]]) for f in folders for n in range(len(parts) + 1))
    return [tidied(stem + end) for stem in stems for end in (".py", "/__init__.py")]


def import_candidates(program: Program, path: str, text: bytes) -> list[str]:
    """Return the paths that a module's `import` statements would run, if they existed."""
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):
        nodes = []
    here = posixpath.dirname(path) or "."
    roots = import_roots(program)
    modules: list[tuple[Iterable[str], str]] = []
    for node in nodes:
        if isinstance(node, ast.Import):
            modules += [(roots, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            bases = [posixpath.normpath(here + "/.." * (node.level - 1))] if node.level else roots
            modules += [(bases, f"{node.module or ''}.{alias.name}") for alias in node.names]
    candidates = [f"{here}/__init__.py"]
    if posixpath.basename(path) == "__init__.py" and posixpath.basename(here) not in (".", ".."):
        candidates.append(posixpath.join(posixpath.dirname(here), "__init__.py"))
    for folders, module in modules:
        candidates += files_of(module, folders)
    return sorted(set(map(tidied, candidates)))
