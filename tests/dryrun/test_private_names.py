"""The dry run over the stand-in libraries touches few of torch's private names, and lists them."""

import ast
import re

from kbundle.dryrun.start import PRIVATE_NAMES
from tests.project import ROOT

_FOR_META_TENSORS = ROOT / "kbundle/dryrun/custom_ops.py"
FILES = [*ROOT.glob("kbundle/dryrun/*.py"), *ROOT.glob("kbundle/dryrun/values/*.py")]


def test_every_private_attribute_is_one_that_is_checked_for():
    used = {
        node.attr
        for file in {*FILES} - {_FOR_META_TENSORS}
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute)
        and re.match("_[^_]", node.attr)
        and ast.unparse(node.value) not in ("self", "sys", "os")
    }
    listed = {part for name in PRIVATE_NAMES for part in name.split(".")}
    assert {"_C", "_impls"} < used
    assert used - listed == {"_schema", "_index_put_impl_"}
    assert len(PRIVATE_NAMES) + 2 < 15
