"""A recipe with both captured kernels and machine code, which is slow to copy into a build."""

import pytest

from kbundle.bundle.reader import Bundle
from tests.compiler.ready import made

pytestmark = pytest.mark.nvcc
TABLE = '[kernels.put]\nsource = "put.cubin"\nentry = "put"\nkeep = true'


def test_the_build_is_written_again_only_when_the_captured_part_changes(app):
    app.program("fill(X, 64, BLOCK=32)", TABLE).write({"put.cubin": made.one()})
    build = app / "kbundle-out/app.all.kbundle"
    first, written = app.json("ship")["build"], build.stat().st_ctime_ns
    assert app.json("ship")["build"] == first | {"compiled": 0, "cached": 1}
    assert build.stat().st_ctime_ns == written
    app.edit("main.py", "BLOCK=32", "BLOCK=64")
    app.json("ship")
    found = [
        (v.candidate.kernel, v.candidate.params.get("BLOCK")) for v in Bundle(build).variants()
    ]
    assert found == [("put", None), ("toy.fill", 64)]
