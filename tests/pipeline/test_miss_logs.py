"""The miss logs that a recipe lists."""

import os
import shutil
import subprocess
import sys

import pytest

from tests import sample
from tests.project import Project

PRODUCTION = """
    import contextlib
    with kbundle.dry_run("h100"):
        for dtype in ("int32", "float64"):
            with contextlib.suppress(kbundle.Error):
                scale(dtype, 8)
"""
BOTH = {("scale", kind, 128, "sm_90") for kind in ("float", "int")}


@pytest.fixture(scope="module")
def _shipped(tmp_path_factory):
    project = sample.write(Project(tmp_path_factory.mktemp("shipped")))
    project.run("ship")
    env = {**os.environ, "KBUNDLE_MISS_LOG": "production.jsonl"}
    command = [sys.executable, "-c", sample.workload(PRODUCTION)]
    subprocess.run(command, cwd=project.folder, env=env, check=True)
    return project


@pytest.fixture
def shipped(_shipped, tmp_path):
    return Project(shutil.copytree(_shipped.folder, tmp_path / "project"))


@pytest.fixture
def lines(_shipped):
    """A logged request that the recipe can serve, and then one that it cannot."""
    return (_shipped / "production.jsonl").read_text().splitlines(keepends=True)


def listing(project, *entries):
    project.edit("kbundle.toml", 'name = "demo"', f'name = "demo"\nmiss_logs = {list(entries)}')
    return project


def test_check_fails_until_a_ship_has_read_the_logs_and_every_later_ship_keeps_them(shipped, lines):
    listing(shipped, "logs/**/*.jsonl").write({"logs/a/1.jsonl": lines[0]})
    assert "lines of `miss_logs`, so production may miss again: logs/a/1.jsonl:1" in shipped.fails(
        "check"
    )
    shipped.run("ship"), shipped.run("ship")
    assert sample.shipped(shipped) == BOTH
    assert "miss log on h100" in shipped.run("why", sample.BUNDLE, "scale").stdout


def test_stale_and_damaged_lines_are_named_and_skipped_and_may_then_be_removed(shipped, lines):
    listing(shipped, "log").write({"log": lines[1] + lines[0][:50] + "\n" + lines[0]})
    (text,) = (n for n in shipped.json("ship")["prune"]["notes"] if "warning[stale-miss]" in n)
    assert "log:1: today's recipe cannot serve this request" in text
    assert "log:2: not a valid request" in text
    assert sample.shipped(shipped) == BOTH
    shipped.write({"log": lines[0]}).run("check", "--fresh")


def test_a_log_that_is_only_given_as_a_trace_is_still_held_to_every_line(shipped, lines):
    listing(shipped, "log").write({"log": lines[1], "log2": lines[1]})
    shipped.run("prune", "--trace", "log")
    assert "log2:1: today's recipe" in shipped.fails("prune", "--trace", "log2")


def test_a_missing_file_fails_prune_and_is_a_warning_for_a_check_that_is_not_fresh(shipped):
    assert "gone.jsonl: cannot read" in listing(shipped, "gone.jsonl").fails("prune")
    assert "warning[miss-log-unread]" in shipped.run("check").stdout
    assert "gone.jsonl: cannot read" in shipped.fails("check", "--fresh")


def test_a_pattern_with_no_match_and_another_bundles_log_are_warnings(shipped, lines):
    before = (shipped / sample.BUNDLE).read_bytes()
    listing(shipped, "none/*.jsonl", "logs", "a[1]")
    shipped.write({"logs/other": lines[0].replace('"demo"', '"other"'), "a[1]": ""})
    notes = shipped.json("prune")["notes"]
    (unmatched,) = (note for note in notes if note.startswith("warning[no-miss-log]"))
    assert "'none/*.jsonl'" in unmatched
    assert any(note.startswith("warning[foreign-miss-log]") for note in notes)
    assert (shipped / sample.BUNDLE).read_bytes() == before


def test_a_listed_file_that_is_no_miss_log_is_refused(shipped):
    assert "workload.py is in `miss_logs`, and is not" in listing(shipped, "*.py").fails("prune")
