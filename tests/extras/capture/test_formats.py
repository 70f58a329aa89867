"""The files of format version 2 still work. See `tests/formats`."""

import shutil

import pytest
import triton

from tests.formats.test_formats import V2


@pytest.fixture
def app(program):
    shutil.copytree(V2, program.folder, dirs_exist_ok=True)
    program.script = "main.py"
    return program


@pytest.mark.skipif(triton.__version__ != "3.9.0", reason="a bundle serves one version of Triton")
def test_the_bundle_serves_its_winner(app):
    assert [launch[2][0] for launch in app.served().launches] == [(32, 1, 1)]


def test_the_trace_miss_log_and_tuning_file_prune(app):
    app.run("build")
    app.run("prune", "--trace", "trace.json", "--trace", "misses.jsonl", "-o", "new.kbundle")
    listed = app.json("inspect", "new.kbundle")["candidates"]
    shipped = [item["params"] for item in listed if item["kernel"] == "kernels.fill"]
    assert sorted(params["BLOCK"] for params in shipped) == [16, 32]
