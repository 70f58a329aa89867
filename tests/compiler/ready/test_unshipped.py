"""A pattern's kernels that do not ship share a record, and all goes on as if each had its own."""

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
BUNDLE, BUILD = "kernels.kbundle", "kbundle-out/kernels.all.kbundle"
TABLE = """
    source = "c/*.cubin"
    entry = "put*"
    signature = { x = "int*" }
    grid = ["x.size"]
    block = [1]
"""
NAMES = [f"put{n:03}" for n in range(300)]
CALL = 'k["{}"](kbundle.empty(4, "int32"))\n'


def cubins(names, folder="c"):
    return {f"{folder}/{n}.cubin": made.one("put000").replace(b"put000", n.encode()) for n in names}


def ship(project, count):
    files = cubins(NAMES[:count])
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


def test_they_cost_a_few_bytes_in_all(original):
    data = (original / BUNDLE).read_bytes()
    records, _ = independent.read(data)
    assert "put002" not in json.dumps([*records.items()])
    assert len(data) < 2500
    assert sorted(independent.kernels(records)) == NAMES


def test_reports_and_the_library_still_know_each_by_name(original):
    assert original.json("inspect", BUNDLE)["built"] == dict.fromkeys(NAMES, 1)
    assert original.json("why", BUNDLE, "put002")["built"] == 1
    kernels = kbundle.load(original / BUNDLE)
    assert kernels.names == tuple(NAMES)
    for slip in ("put299x", "xput299"):
        with pytest.raises(kbundle.KernelMissingError, match="Did you mean 'put299'"):
            kernels[slip]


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
    kernels["put002"](kbundle.empty(4, "int32"))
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
    assert "lacks what `keep` asks for: put000" in report["error"]


def test_a_replay_knows_a_copy_of_its_bundle_by_them(shipped):
    (shipped / "copy").mkdir()
    shutil.copy(shipped / BUNDLE, shipped / "copy")
    shipped.edit("main.py", BUNDLE, f"copy/{BUNDLE}")
    shipped.edit("main.py", "put001", "put002")
    shipped.run("ship")
    assert sample.shipped(shipped, BUNDLE) == {("put002", "sm_90")}


def test_groups_lose_nothing(project, monkeypatch):
    files = cubins(["put000", "put002", "put004", "put006"]) | cubins(["put001", "put003"], "d")
    files["c/old.cubin"] = made.one("put_old", target="sm_80")
    other = '[kernels.other]\nsource = "d/*.cubin"\nentry = "put*"\nargs = ["y"]'
    made.write(project, files, TABLE + other, targets="[80, 90]")
    with (project / "kbundle.toml").open("a") as recipe:
        recipe.write('[kernels.put004]\nsource = "c/put000.cubin"\nentry = "put000"\nkeep = true')

    def shipped_as():
        (project / BUILD).unlink(missing_ok=True)
        report = project.json("ship")["prune"]
        bundles = [Bundle(project / path) for path in (BUILD, BUNDLE)]
        seen = [(bundle.families(), bundle.origin.source_info) for bundle in bundles]
        return len(bundles[1].groups), report["built"], report["notes"], seen

    apart = shipped_as()
    monkeypatch.setattr("kbundle.providers.declared.grouping.MOST_UNGROUPED", 1)
    monkeypatch.setattr("kbundle.providers.declared.grouping.MOST_MEMBERS", 2)
    assert (apart[0], shipped_as()) == (0, (4, *apart[1:]))
    project.run("build", "--target", "sm_90")
    assert "without --target" in project.fails("prune")
