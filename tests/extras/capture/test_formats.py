"""What today's kbundle does with the Triton kernels in earlier files. See `tests/formats`."""

import json
import shutil
from importlib.metadata import version

import pytest

from tests.formats.test_formats import V2, V3

UNPROVEN = "app.kbundle has captured kernels from an earlier kbundle"
SHIP_AGAIN = "Run `kbundle ship` again."


@pytest.fixture
def app(program):
    shutil.copytree(V2, program.folder, dirs_exist_ok=True)
    program.script = "main.py"
    return program


@pytest.mark.parametrize("made", ["shipped", "repruned"])
def test_a_bundle_with_evidence_serves_its_winner_whatever_its_format_version(app, made):
    kept = V2 / "proved" / f"{made}-{version('triton')}.kbundle"
    assert kept.exists(), "This Triton needs a bundle of its own. tests/formats says how."
    shutil.copy(kept, app / "app.kbundle")
    assert kept.read_bytes()[8] == (V2 / "app.kbundle").read_bytes()[8]
    served = app.served()
    assert [(launch[0], launch[2][0]) for launch in served.launches] == [("fill", (32, 1, 1))]
    assert not served.stderr
    assert app.json("check")["launches"] == 1


def test_a_bundle_without_evidence_is_a_miss_that_says_to_ship_again(app):
    refused, compiled = app.served(status=1), app.served(on_miss="compile")
    assert compiled.names() == ["fill"]
    assert compiled.stderr.count("Triton compiles instead") == 1
    checked = app.json("check", status=1)
    assert [miss["kernel"] for miss in checked["misses"]] == ["kernels.fill"]
    doctor = app.json("doctor", "app.kbundle", status=1)
    for text in (refused.stderr, compiled.stderr, checked["error"], doctor["error"]):
        assert UNPROVEN in text
        assert SHIP_AGAIN in text


def test_the_trace_miss_log_and_tuning_file_prune_to_a_bundle_that_serves(app):
    app.run("build")
    app.run("prune", "--trace", "trace.json", "--trace", "misses.jsonl")
    listed = app.json("inspect", "app.kbundle")["candidates"]
    shipped = [item["params"] for item in listed if item["kernel"] == "kernels.fill"]
    assert sorted(params["BLOCK"] for params in shipped) == [16, 32]
    assert [launch[2][0] for launch in app.served().launches] == [(32, 1, 1)]


def test_a_tuning_file_with_no_decisions_does_not_excuse_an_untuned_one(app):
    app.run("build")
    trace, other = (json.loads((at / "trace.json").read_text()) for at in (V2, V3 / "hosted"))
    trace["captured"]["decisions"] += other["captured"]["decisions"]
    app.write({"trace.json": json.dumps(trace)})
    assert "inductor.padding_" in app.fails("prune", "--trace", "trace.json", "--require-tuned")


def test_inductors_kernels_with_no_record_of_decisions_must_be_replayed_again(program):
    shutil.copytree(V2 / "undecided", program.folder, dirs_exist_ok=True)
    cause = "has no record of the choices that Inductor makes by timing"
    error = program.fails("prune", "--trace", "trace.json")
    assert f"trace.json {cause}" in error
    assert "kbundle replay" in error
    program.write({"main.py": ""})
    assert f"app.kbundle {cause}" in program.json("check", "--fresh", status=1)["error"]
