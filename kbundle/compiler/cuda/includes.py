"""Follows `#include` lines. It ignores `#if`, and so finds more than the compiler reads."""

import os
import posixpath
import re

from kbundle.compiler.source_files import Dependencies, SourceFile, SourceFiles
from kbundle.model.recipe import Program

_GAP = rb"(?:[ \t]|/\*.*?\*/)*"
_NAMED = re.compile(
    rb"(?:#%binclude|__has_include)(_next)?%b\(?%b([<\"])([^>\"\n]+)" % (_GAP, _GAP, _GAP)
)
_COMPUTED = re.compile(rb"^(?:\xef\xbb\xbf)?[ \t]*#[ \t]*include[ \t]+\w", re.MULTILINE)
_CCCL_FOLDERS = ("cub", "cuda", "nv", "thrust")


def scan_includes(program: Program, file: SourceFile, files: SourceFiles) -> Dependencies:
    text = re.sub(rb"\\\r?\n", b"", file.data)
    paths, absolute = [], False
    for is_next, bracket, spelling in _NAMED.findall(text):
        name = os.fsdecode(spelling)
        folders = [(folder, files.location(folder)) for folder in program.include]
        if bracket == b'"' or name.startswith("/"):
            folders.insert(0, (posixpath.dirname(file.path), os.path.dirname(file.location)))
        matches = []
        for folder, location in folders:
            # `..` after a symbolic link leads elsewhere than the text says, so keep both.
            path = posixpath.normpath(posixpath.join(folder, name))
            if files.read(path, os.path.join(location, name)):
                matches.append(path)
        paths += matches if is_next else matches[:1]
        if matches and name.startswith("/"):
            absolute = True
    return Dependencies(tuple(paths), bool(_COMPUTED.search(text)), absolute)


def vendored_folders(program: Program) -> list[str]:
    """Where a copy of CCCL on the include path would be. The toolkit's headers reach into it."""
    return [posixpath.join(folder, name) for folder in program.include for name in _CCCL_FOLDERS]
