"""A pattern's kernels that do not ship have no record, and all goes on as if they had."""

import json
import shutil

import pytest

import kbundle
from kbundle.bundle.reader import Bundle
from kbundle.model.devices import find_device
from kbundle.model.targets import Target
from kbundle.tuning.records import Result, Timing, update_results
from tests import sample
from tests.bundle import independent
from tests.compiler.ready import made
from tests.project import Project

pytestmark = made.needs_tools
BUNDLE = "kernels.kbundle"
TABLE = """
    source = "c/*.cubin"
    entry = "put*"
    signature = { x = "int*" }
    grid = ["x.size"]
    block = [1]
"""
CALL = 'k["{}"](kbundle.empty(4, "int32"))\n'


def cubins(names, folder="c"):
    return {f"{folder}/{n}.cubin": made.one("put000").replace(b"put000", n.encode()) for n in names}


def ship(project, count):
    files = cubins(f"put{n:03}" for n in range(count))
    return made.write(project, files, TABLE, calls=CALL.format("put001")).json("ship")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    report = ship(project := Project(tmp_path_factory.mktemp("unshipped")), 300)
    assert (report["prune"]["candidates"], report["prune"]["built"]) == (1, 300)
    return project


@pytest.fixture
def shipped(original, project):
    shutil.copytree(original.folder, project.folder, dirs_exist_ok=True)
    return project


def test_they_are_named_nowhere_and_the_bundle_is_of_version_3(original):
    data = (original / BUNDLE).read_bytes()
    records, _ = independent.read(data)
    assert data[8] == 3
    assert "put002" not in json.dumps([*records.items()])
    assert len(data) < 2500
    assert original.json("inspect", BUNDLE)["built"] == {"put001": 1, "k (unshipped)": 299}
    assert "no workload launches it" in original.run("why", BUNDLE, "put002").output
    assert "no kernel named 'get'" in original.fails("why", BUNDLE, "get", status=2)


def test_a_call_misses_and_its_line_in_the_log_ships_it(shipped, double, monkeypatch):
    monkeypatch.setenv("KBUNDLE_MISS_LOG", str(shipped / "misses.jsonl"))
    kernel, x = kbundle.load(shipped / BUNDLE)["put299"], kbundle.empty(4, "int32")
    assert kernel.args == ("x",)
    with pytest.raises(kbundle.KernelMissingError, match="has no put299 for sm_90"):
        kernel(x)
    shipped.run("prune", "--trace", "misses.jsonl")
    kbundle.load(shipped / BUNDLE)["put299"](x)
    assert [(launch.function, launch.grid) for launch in double.launches] == [("put299", (4, 1, 1))]


def test_a_fallback_serves_them_and_keeps_its_own_rules(original, project, double):
    table = 'source = "c/*.cubin"\nentry = "*"\nargs = ["y"]\ngrid = [7]\nblock = [1]'
    made.write(project, cubins(["put002", "put_it"]), table)
    kernels = kbundle.load(original / BUNDLE, fallback=kbundle.jit(project.folder))
    kernels["put002"](y=None)
    kernels["put_it"](y=None)
    assert [launch.grid for launch in double.launches] == [(7, 1, 1)] * 2


def test_the_gates_need_only_the_bundle(shipped):
    shutil.rmtree(shipped / "kbundle-out")
    shipped.run("check", "--fresh")
    shipped.edit("kbundle.toml", "put*", "put0*")
    assert "the recipe's kernels.k changed" in shipped.fails("check", "--fresh")
    shutil.rmtree(shipped / "c")
    shipped.edit("kbundle.toml", '"put0*"', '"put*"\nkeep = true')
    unknown = dict.fromkeys(["runner_up", "default", "driver", "compiler", "code", "space"])
    won = Result("put007", find_device("h100"), Target(90), {}, (), (), Timing({}, 1.0), **unknown)
    update_results(shipped / "tuning.json", shipped.folder, lambda _: [won])
    shipped.edit("main.py", "put001", "put002")
    report = shipped.json("check", status=1)
    assert [miss["kernel"] for miss in report["misses"]] == ["put002"]
    assert "lacks what `keep` asks for: other kernels of kernels.k" in report["error"]


def test_a_replay_knows_a_copy_of_its_bundle_by_them(shipped):
    (shipped / "copy").mkdir()
    shutil.copy(shipped / BUNDLE, shipped / "copy")
    shipped.edit("main.py", BUNDLE, f"copy/{BUNDLE}")
    shipped.edit("main.py", "put001", "put002")
    shipped.run("ship")
    assert sample.shipped(shipped, BUNDLE) == {("put002", "sm_90")}


def test_among_a_few_a_misspelt_name_is_still_refused_at_once(project):
    made.write(project, cubins(["put000", "put001"]), TABLE + "keep = true").run("ship")
    assert (project / BUNDLE).read_bytes()[8] == 1
    ship(project, 3)
    assert kbundle.load(project / BUNDLE)["put002"].name == "put002"
    with pytest.raises(kbundle.KernelMissingError, match="no kernel named 'put003'"):
        kbundle.load(project / BUNDLE)["put003"]


def test_each_kernel_of_overlapping_patterns_has_its_own_rules(project, monkeypatch):
    monkeypatch.setattr("kbundle.model.unshipped._MOST_DIGESTS", 1)
    files = cubins(["put000", "put002", "put004"]) | cubins(["put001", "put003"], "d")
    other = '[kernels.other]\nsource = "d/*.cubin"\nentry = "put*"\nargs = ["y"]'
    made.write(project, files, TABLE + other, calls=CALL.format("put000")).run("ship")
    kernels = kbundle.load(project / BUNDLE)
    assert [kernels[f"put00{n}"].args[0] for n in range(5)] == [*"xyxyx"]
    assert sum(family.built for family in Bundle(project / BUNDLE).families()) == 5
