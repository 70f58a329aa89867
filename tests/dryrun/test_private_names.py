"""The dry run over the stand-in libraries touches few of torch's private names, and lists them."""

import ast
import re

from kbundle.dryrun.start import NCCL_PRIVATE_NAMES, PRIVATE_NAMES
from tests.project import ROOT

_FOR_META_TENSORS = ROOT / "kbundle/dryrun/custom_ops.py"
FILES = [*ROOT.glob("kbundle/dryrun/*.py"), *ROOT.glob("kbundle/dryrun/values/*.py")]


def test_the_private_attributes_that_are_used_are_the_ones_that_are_checked_for():
    used = {
        node.attr
        for file in {*FILES} - {_FOR_META_TENSORS}
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute)
        and re.match("_[^_]", node.attr)
        and ast.unparse(node.value) not in ("self", "sys", "os")
    }
    names = PRIVATE_NAMES + NCCL_PRIVATE_NAMES
    listed = {part for name in names for part in name.split(".") if part[0] == "_"}
    assert listed - used == {"_guards"}  # That module is taken from `sys.modules`, by a string.
    assert used - listed == {"_schema", "_index_put_impl_"}
