import re

import pytest

from kbundle.pipeline.refusals import NAMES, name_of
from tests import sample
from tests.project import ROOT

CATCHING = """
    from kbundle.recording import journal, session
    scale("float32", 1)
    for name in "cuFirst", "cuSecond":
        text = f"a.py:1: a dry run cannot call {name}. Run `kbundle replay --on-device`."
        session.join().journal.add(journal.entry("refused", text=text))
"""


def test_a_caught_refusal_fails_replay_and_check_until_the_printed_line_is_added(project):
    sample.write(project, CATCHING).run("build")
    error = project.fails("replay", "--tolerate", "cuF*")
    assert "cuSecond: a.py:1: a dry run cannot call cuSecond" in error
    assert not (project / sample.TRACE).exists()
    line = error.splitlines()[-1]
    assert line == '  tolerate = ["cuF*", "cuSecond"]'
    project.edit("kbundle.toml", '"workload.py"]', f'"workload.py"]\n{line}')
    report = project.json("ship", "--tolerate", "idle")
    text = "Workload main tolerates 'idle', which matches no refusal that it met."
    note = f"warning[unused-tolerate]: {text}"
    assert report["replay"]["notes"] == report["check"]["notes"] == [note]
    error = project.fails("check", "--", "python", "workload.py")
    assert "give --tolerate cuFirst --tolerate cuSecond" in error


@pytest.mark.parametrize(
    ("what", "name"),
    [
        ("call cublasFoo, which `aten.mm` needs", "cublasFoo"),
        ("give that attribute of a pointer", "pointer-attribute"),
        ("run /a/b.so, which has NVIDIA's own CUDA runtime inside", "static-runtime-b.so"),
        ("compile with Inductor's `max_autotune`, which times", "inductor-max_autotune"),
        ("share a graph's memory with a peer", "share-graph-memory-with"),
    ],
)
def test_a_refusals_name_does_not_depend_on_its_place(what, name):
    assert name_of(f"/a/b.py:3: a dry run cannot {what}. Run `kbundle replay`.") == name


def test_rewording_a_refusal_cannot_change_its_name_unnoticed():
    package = ROOT / "kbundle"
    paths = [*package.glob("dryrun/**/*.[cp]*"), *package.glob("jits/**/*.py")]
    source = "".join(path.read_text() for path in paths if path.suffix in (".c", ".py"))
    joined = re.sub(r'"\s+f?"', "", source)
    assert [words for words in NAMES if words not in joined] == []
