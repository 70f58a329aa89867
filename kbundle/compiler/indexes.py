"""The kinds of index."""

from kbundle.compiler.index import Index
from kbundle.compiler.ready.index import ReadyIndex
from kbundle.model.recipe import Program

INDEXES = (ReadyIndex, Index)


def index_of(program: Program) -> type[Index]:
    return next(kind for kind in INDEXES if kind.takes(program))
