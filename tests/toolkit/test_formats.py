"""A stored build must go on serving, so a request's key may never change."""

import hashlib
import shutil

import pytest

from tests.project import ROOT
from tests.toolkit.conftest import Jit


@pytest.fixture
def stored(tmp_path):
    return Jit(shutil.copytree(ROOT / "tests/formats/v4/nvcc", tmp_path / "app"))


def test_a_stored_build_serves_until_its_header_is_edited(stored):
    (file,) = stored.json("extract", "app.kbundle", "out")["files"]
    assert (
        stored.served().stdout.strip() == hashlib.sha256((stored / file).read_bytes()).hexdigest()
    )
    stored.edit("factor.h", "2", "3")
    assert "factor.h differs" in stored.served(status=1).stderr


@pytest.mark.nvcc
def test_a_stored_miss_log_adds_its_build(stored):
    stored.run("ship")
    stored.run("prune", "--trace", "misses.jsonl")
    stored.edit("factor.h", "2", "3")
    assert stored.served().stdout == stored.stock()
