import json
import os
import shutil
import subprocess
import sys

import pytest

import kbundle
from kbundle.binaries.cubin import Cubin
from tests import sample
from tests.project import Project


@pytest.fixture(scope="module")
def _shipped(tmp_path_factory):
    project = sample.write(Project(tmp_path_factory.mktemp("shipped")))
    project.run("ship")
    return project


@pytest.fixture
def shipped(_shipped, tmp_path):
    return Project(shutil.copytree(_shipped.folder, tmp_path / "project"))


def test_the_bundle_has_no_code_of_any_other_kernel_from_the_same_file(shipped):
    (file,) = shipped.json("extract", sample.BUNDLE, "cubins")["files"]
    image = (shipped / file).read_bytes()
    assert Cubin(image).kernels == ["_Z5scaleIfLi128EEvPT_i"]
    assert b"never_launched" not in image


def test_the_bundle_is_the_union_of_the_traces_and_keep_for_each_target(project):
    sample.write(project).write({"other.py": sample.workload("scale('int32', 20000)")})
    project.edit("kbundle.toml", '["sm_90"]', '["sm_80", "sm_90"]')
    project.edit("kbundle.toml", "grid = 1", 'grid = 1\nkeep = "sm >= 90"')
    project.edit("kbundle.toml", "n <= THREADS * 100", "n <= THREADS * sm_count * 1.2")
    project.edit(
        "kbundle.toml", "[workloads", '[workloads.other]\nrun = "python other.py"\n[workloads'
    )
    project.run("ship")
    assert sample.shipped(project) == {
        ("scale", "float", 128, "sm_80"),
        ("scale", "float", 128, "sm_90"),
        ("scale", "int", 256, "sm_80"),
        ("scale", "int", 128, "sm_90"),
        ("fill", "sm_90"),
    }


def test_keep_alone_ships_without_a_workload(project):
    sample.write(project).edit("kbundle.toml", "tune_by", "keep = true\ntune_by")
    project.edit("kbundle.toml", '[workloads.main]\nrun = ["python", "workload.py"]', "")
    assert project.json("ship")["prune"]["candidates"] == 4


def test_bytes_depend_on_no_folder_time_hash_seed_cache_or_job_count(tmp_path):
    def ship(folder, jobs, seed):
        project = sample.write(Project(tmp_path / folder), "scale('int32', 9), scale('float32', 9)")
        project.edit("kbundle.toml", "grid = 1", "grid = 1\nkeep = true")
        project.edit("kbundle.toml", "[compile]", '[compile]\noptions = "-lineinfo"')
        project.edit("kernels.cu", "int i =", "assert(n > 0); int i =")
        os.utime(project / "kernels.cu", (seed * 1e6, seed * 1e6))
        env = {"PYTHONHASHSEED": str(seed), "KBUNDLE_CACHE": str(project / "cache")}
        process = project.spawn("ship", "-j", jobs, env=env)
        assert process.wait() == 0, process.communicate()
        return (project / sample.BUNDLE).read_bytes()

    assert ship("a", 1, 1) == ship("b/deeper é", 3, 2) == ship("a", 2, 3)


def test_a_trace_survives_an_edit_of_the_source_and_a_new_kernel(shipped):
    earlier = (shipped / sample.BUNDLE).read_bytes()
    shipped.edit("include/deep/two.h", "2", "3")
    new = '[kernels.new]\nsource = "kernels.cu"\nentry = "never_launched"\n[workloads'
    shipped.edit("kbundle.toml", "[workloads", new)
    shipped.run("build"), shipped.run("prune")
    assert (shipped / sample.BUNDLE).read_bytes() != earlier
    assert sample.shipped(shipped) == {("scale", "float", 128, "sm_90")}


TOML = "kbundle.toml"


@pytest.mark.parametrize(
    ("file", "old", "new", "rebuild", "complaint"),
    [
        ("include/deep/two.h", "2", "3", False, "deep/two.h changed. Run `kbundle build`"),
        (TOML, "grid = 1", "grid = 2", False, "kernels.fill changed. Run `kbundle build`"),
        (TOML, "[128, 256]", "[64, 256]", True, "128) for sm_90, which the recipe no longer"),
        (TOML, "[128, 256]", "[256, 128]", True, "rules for scale. Run `kbundle replay"),
        (TOML, "workloads.main", "workloads.new", False, "workload 'main', which the recipe"),
        (TOML, "[compile]", 'devices = ["h100", "h200"]\n[compile]', False, "main on h200"),
        (TOML, "[workloads", '[workloads.b]\nrun = "true"\n[workloads', False, "--workload b"),
        (TOML, '"workload.py"', '"workload.py", "-x"', False, "before workloads.main changed"),
        (sample.TRACE, '"THREADS": 128', '"THREADS": 256', False, "not that of its parameters"),
        (sample.TRACE, '"version": 4', '"version": 99', False, "upgrade kbundle"),
        (sample.TRACE, '"launches": [', '"launches": ', False, "not a valid trace"),
    ],
)
def test_stale_inputs_say_what_to_rerun_and_leave_the_bundle(
    shipped, file, old, new, rebuild, complaint
):
    earlier = (shipped / sample.BUNDLE).read_bytes()
    shipped.edit(file, old, new)
    if rebuild:
        shipped.run("build")
    assert complaint in shipped.fails("prune")
    assert (shipped / sample.BUNDLE).read_bytes() == earlier


def test_a_full_replay_drops_the_traces_of_a_removed_workload(shipped):
    shipped.edit("kbundle.toml", "workloads.main", "workloads.renamed")
    assert len(shipped.json("replay")["removed"]) == 1
    assert shipped.json("prune")["candidates"] == 1


def test_prune_without_a_build_says_to_build(project):
    assert "Run `kbundle build` first" in sample.write(project).fails("prune")


@pytest.mark.parametrize("name", ["kernels.cu", "include", sample.BUILD])
def test_output_never_overwrites_what_is_not_a_shipped_bundle(shipped, name):
    before = sorted((p, p.read_bytes()) for p in shipped.folder.rglob("*") if p.is_file())
    assert "another output" in shipped.fails("prune", "-o", name, status=2)
    assert sorted((p, p.read_bytes()) for p in shipped.folder.rglob("*") if p.is_file()) == before


def test_a_damaged_bundle_is_replaced(shipped):
    whole = (shipped / sample.BUNDLE).read_bytes()
    (shipped / sample.BUNDLE).write_bytes(whole[:100])
    shipped.run("prune")
    assert (shipped / sample.BUNDLE).read_bytes() == whole


def test_a_bundle_over_max_size_is_not_written_and_what_grew_is_shown(shipped):
    earlier = (shipped / sample.BUNDLE).read_bytes()
    shipped.edit("kbundle.toml", "[compile]", f"max_size = {len(earlier)}\n[compile]")
    shipped.run("prune")
    shipped.edit("kbundle.toml", "grid = 1", "grid = 1\nkeep = true")
    error = shipped.fails("prune")
    assert "What grew:\n  fill for sm_90: +" in error
    assert "0 -> 1 candidates" in error
    assert (shipped / sample.BUNDLE).read_bytes() == earlier


def test_prune_points_out_kernels_whose_conditions_read_arguments(shipped):
    assert any("of scale" in note and "`warm`" in note for note in shipped.json("prune")["notes"])


def _production(project, body):
    program = sample.workload(f"with kbundle.dry_run('h100'):\n    {body}")
    env = {**os.environ, "KBUNDLE_MISS_LOG": "misses.jsonl"}
    command = [sys.executable, "-c", program]
    return subprocess.run(command, cwd=project.folder, env=env, capture_output=True).returncode


def test_a_miss_log_is_resolved_afresh_under_todays_recipe(shipped):
    assert _production(shipped, "scale('int32', 8)") == 1
    shipped.edit("kbundle.toml", "[128, 256]", "[64, 128, 256]")
    shipped.run("build"), shipped.run("replay"), shipped.run("prune", "--trace", "misses.jsonl")
    assert sample.shipped(shipped) == {("scale", t, 64, "sm_90") for t in ("float", "int")}
    assert _production(shipped, "scale('int32', 8)") == 0


def test_a_miss_log_is_found_in_a_pipe_or_a_nested_folder_and_must_be_this_bundles(shipped):
    _production(shipped, "scale('int32', 8)")
    log = (shipped / "misses.jsonl").read_text()
    piped = shipped.spawn("prune", "--trace", "/dev/stdin", stdin=subprocess.PIPE)
    assert "Shipped  2 of 5" in piped.communicate(log)[0]
    foreign = log.replace('"demo"', '"other"')
    report = shipped.write({"logs/a/b": log + foreign}).json("prune", "--trace", "logs")
    assert (report["candidates"], "skipped 1 made of other" in report["notes"][0]) == (2, True)
    assert "only the misses of other" in shipped.write({"x": foreign}).fails(
        "prune", "--trace", "x"
    )


def test_a_request_that_the_recipe_cannot_serve_is_named_by_its_line(shipped):
    _production(shipped, "scale('float32', 8), scale('float64', 8)")
    assert "misses.jsonl:2: today's recipe" in shipped.fails("prune", "--trace", "misses.jsonl")


def test_a_trace_from_elsewhere_adds_to_the_recipes_own(shipped):
    shipped.write({"other.py": sample.workload("scale('int32', 8)")})
    (path,) = (t["path"] for t in shipped.json("replay", "--", "python", "other.py")["traces"])
    shutil.move(path, shipped / "sent.json")
    assert shipped.json("prune", "--trace", "sent.json", "-o", "both.kbundle")["candidates"] == 2


def test_the_shipped_bundle_launches_the_extracted_cubin(shipped, double):
    (file,) = shipped.json("extract", sample.BUNDLE, "cubins")["files"]
    x = kbundle.empty(1000)
    kbundle.load(shipped / sample.BUNDLE)["scale"](x, 1000)
    (launch,) = double.launches
    assert launch.cubin == (shipped / file).read_bytes()
    assert (launch.grid, launch.block) == ((8, 1, 1), (128, 1, 1))
    assert launch.arguments == [x.address.to_bytes(8, "little"), (1000).to_bytes(4, "little")]


def test_the_toolchain_is_recorded(shipped):
    toolchain = json.loads(shipped.run("inspect", "--json", sample.BUNDLE).stdout)["toolchain"]
    assert {"nvrtc", "headers", "zstd", "kbundle"} <= toolchain.keys()
