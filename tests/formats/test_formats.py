"""Files that a release wrote must open, whole, for ever. Never regenerate them: add a folder.

Each folder has its recipe beside the files: for version 1, that of `tests.sample`. The winners are
made up, so that the bundles have some. `tests/extras/capture` serves and prunes version 2, and
`tests/jits` versions 3 and 4.

| Files | Written by |
| --- | --- |
| `v2/proved/shipped-*` | `kbundle ship` at commit 39a335e, in `v2`, under the Triton in the name. |
| `v2/proved/repruned-*` | `kbundle prune` there, from `v2/trace.json`. |
| `v2/undecided` | `replay` at e0ac3a7, with torch's folder renamed, and then `prune` at 39a335e. |
| `v3/cute`, `v3/tilelang` | `kbundle ship` at 39a335e. `tests/extras/dsl` serves them. |

A bundle serves one release of Triton, so each supported release needs its own pair in `proved`.
"""

import json
import shutil
from pathlib import Path

import pytest

import kbundle
from kbundle.bundle.reader import Bundle
from kbundle.model.requests import parse_miss_log
from kbundle.model.tags import NEWEST_VERSION
from kbundle.recording.traces import Trace
from kbundle.tuning.records import read_results, update_results
from tests import sample
from tests.bundle import independent
from tests.project import Project

V1, V2, V3, V4 = (Path(__file__).with_name(f"v{version}") for version in range(1, 5))


def test_a_version_1_bundle_opens_whole_and_launches(double):
    Bundle(V1 / "demo.kbundle").verify()
    kernels = kbundle.load(V1 / "demo.kbundle")
    x = kbundle.empty(1000)
    kernels["scale"](x, 1000)
    kernels["fill"](x, 1)
    assert [(launch.function, launch.grid, launch.block) for launch in double.launches] == [
        ("_Z5scaleIfLi256EEvPT_i", (4, 1, 1), (256, 1, 1)),
        ("fill", (1, 1, 1), (32, 1, 1)),
    ]


def test_a_version_1_bundle_still_passes_its_gate(tmp_path):
    project = sample.write(Project(tmp_path))
    shutil.copytree(V1, project.folder, dirs_exist_ok=True)
    assert project.json("check")["launches"] == 1


def test_a_version_1_trace_miss_log_and_tuning_file_still_prune(tmp_path):
    project = sample.write(Project(tmp_path))
    shutil.copytree(V1, project.folder, dirs_exist_ok=True)
    project.run("build")
    project.run("prune", "--trace", "trace.json", "--trace", "misses.jsonl", "-o", "new.kbundle")
    assert sample.shipped(project, "new.kbundle") == {
        ("scale", "float", 256, "sm_90"),
        ("scale", "int", 128, "sm_90"),
        ("fill", "sm_90"),
    }


def test_every_file_is_written_with_the_newest_version_however_little_it_holds(tmp_path):
    project = sample.write(Project(tmp_path))
    project.run("ship")
    update_results(project / "again.json", tmp_path, lambda _: read_results(V1 / "tuning.json"))
    ((_, bundle, request),) = parse_miss_log((V1 / "misses.jsonl").read_text(), V1)
    texts = [(project / name).read_text() for name in (sample.TRACE, "again.json")]
    versions = [json.loads(text)["version"] for text in (*texts, request.log_line(bundle, "miss"))]
    versions += [path.read_bytes()[8] for path in project.folder.rglob("*.kbundle")]
    assert versions == [4] * 5


def test_a_version_2_bundle_opens_whole_and_launches(double):
    (bundle := Bundle(V2 / "app.kbundle")).verify()
    assert [item.candidate.params["BLOCK"] for item in bundle.variants("kernels.fill")] == [32]
    kernels, x = kbundle.load(V2 / "app.kbundle"), kbundle.empty(1)
    kernels["put"](x, grid=1, block=1)
    kernels["optional"](x, None)
    seen = [(launch.function, launch.integer(0)) for launch in double.launches]
    assert seen == [("put", x.address), ("optional", x.address)]


def test_every_kept_bundle_opens_whole_and_only_one_lacks_evidence():
    bundles = {path: Bundle(path) for path in V1.parent.rglob("*.kbundle")}
    for bundle in bundles.values():
        bundle.verify()
    assert [path for path in bundles if bundles[path].lacks_evidence] == [V2 / "app.kbundle"]


def test_a_version_2_trace_miss_log_and_tuning_file_open():
    assert sum(use.count for use in Trace.read(V2 / "trace.json").uses) == 1
    lines = parse_miss_log((V2 / "misses.jsonl").read_text(), V2)
    assert {request.kernel for _, _, request in lines} == {"kernels.fill"}
    assert [result.winner.tune["BLOCK"] for result in read_results(V2 / "tuning.json")] == [32]


@pytest.mark.parametrize("version", range(1, NEWEST_VERSION + 1))
def test_a_reader_written_from_the_specification_reads_every_version(version):
    (path,) = V1.with_name(f"v{version}").glob("*.kbundle")
    assert path.read_bytes()[8] == version
    bundle, (records, modules) = Bundle(path), independent.read(path.read_bytes())
    ours = [(item.candidate.hash, str(item.target), item.module) for item in bundle.variants()]
    assert sorted(independent.candidates(records)) == sorted(ours) != []
    assert modules == [bundle.module(number).image for number in sorted(bundle.parts())]


def test_a_version_3_trace_miss_log_and_tuning_file_open_and_name_their_jit():
    (bundle := Bundle(V3 / "app.kbundle")).verify()
    records = [
        *(variant.specialization for variant in bundle.variants()),
        *Trace.read(V3 / "trace.json").uses,
        *(request for _, _, request in parse_miss_log((V3 / "misses.jsonl").read_text(), V3)),
        *read_results(V3 / "tuning.json"),
    ]
    assert {(type(record).__name__, record.jit) for record in records} == {
        (kind, "toy") for kind in ("Specialization", "Use", "Request", "Result")
    }


def test_a_version_3_bundle_with_a_group_knows_every_kernel_and_passes_its_gate(project):
    shutil.copytree(V3 / "grouped", project.folder, dirs_exist_ok=True)
    path, names = project / "kernels.kbundle", [f"put{number:03}" for number in range(300)]
    assert sorted(independent.kernels(independent.read(path.read_bytes())[0])) == names
    assert project.json("inspect", path)["built"] == dict.fromkeys(names, 1)
    assert project.json("check")["launches"] == 1


def test_a_version_3_bundle_and_trace_with_host_code_and_decisions_open_whole():
    """They are of a program with two CuTe DSL kernels and a compiled graph."""
    (bundle := Bundle(path := V3 / "hosted" / "app.kbundle")).verify()
    ours = {
        (build.tool, build.key, build.variant): bytes(build.artifacts[0].data)
        for build in bundle.builds
    }
    data, trace = path.read_bytes(), Trace.read(V3 / "hosted" / "trace.json").capture
    assert independent.host_code(data, independent.read(data)[0]) == ours
    assert {jit for jit, _, _ in ours} == {"cute", "inductor"}
    assert {build.artifacts[0].data for build in trace.builds} < set(ours.values())
    assert len(bundle.capture.never_launched) == 1
    assert trace.never_launched == bundle.capture.never_launched
    assert [winner.timings for winner in trace.winners if winner.jit == "inductor"] == [{}]


def test_a_version_4_bundle_and_trace_with_builds_open_whole():
    bundle, data = Bundle(V4 / "app.kbundle"), (V4 / "app.kbundle").read_bytes()
    ours = {item.sha256: bytes(item.data) for b in bundle.builds for item in b.artifacts}
    assert independent.artifacts(data, independent.read(data)[0]) == ours
    (path,) = V4.glob("main.*.json")
    builds = Trace.read(path).capture.whole_builds(path)
    assert [bundle.with_inputs(build) for build in bundle.builds if build.device] == sorted(
        builds, key=lambda build: build.name
    )
    assert {item.kind for b in bundle.builds for item in b.artifacts} == {
        "graph",
        "launcher",
        "object",
    }
