"""Guesses from `#include` lines which files to send with a source. A bad guess costs only time."""

import os
import posixpath
import re
from collections.abc import Iterator

from kbundle.compiler.source_files import SourceFiles, tidied
from kbundle.model.recipe import Program

_NAMED = re.compile(rb'(?:#[ \t]*include|__has_include)(?:_next)?[ \t(]*([<"])([^>"\n]+)')


def likely_includes(program: Program, path: str, files: SourceFiles) -> Iterator[str]:
    for bracket, name in _NAMED.findall(files.read(path) or b""):
        near = [posixpath.dirname(path)] if bracket == b'"' else []
        for folder in (*near, *program.include):
            yield tidied(posixpath.join(folder, os.fsdecode(name)))
