import shutil

import pytest

from tests import sample
from tests.project import Project


@pytest.fixture(scope="module")
def _shipped(tmp_path_factory):
    project = sample.write(Project(tmp_path_factory.mktemp("shipped")), "scale('float32', 20000)")
    project.run("ship")
    return project


@pytest.fixture
def gate(_shipped, tmp_path):
    """Only the recipe, the workload and the bundle."""
    project = Project(tmp_path / "gate")
    for name in ("kbundle.toml", "workload.py", sample.BUNDLE):
        shutil.copy(_shipped / name, project / name)
    return project


def test_check_needs_no_source_and_no_work_file_and_leaves_none(gate):
    assert gate.json("check")["launches"] == 1
    assert not (gate / "kbundle-out").exists()


def test_every_miss_is_listed_with_its_file_and_line(gate):
    body = """
        x = kbundle.empty(8, "int32")
        kernels["scale"](x, 8)
        kernels["fill"].warm(kbundle.meta(8), 1)
        launch = kernels["scale"].prepare(x, 8)
        kbundle.graph([launch])(), launch.update(n=7), launch()
        scale("float32", 20000)
    """
    report = gate.write({"workload.py": sample.workload(body)}).json("check", status=1)
    places = [(miss["file"], miss["line"], miss["kernel"]) for miss in report["misses"]]
    assert places == [
        ("workload.py", 6, "scale"),
        ("workload.py", 7, "fill"),
        ("workload.py", 8, "scale"),
    ]
    assert "has no scale with T=int for sm_90 (it has T=float)" in report["misses"][0]["message"]
    assert report["launches"] == 1


def test_a_miss_that_a_fallback_would_serve_still_fails(gate):
    body = """
        everything = kbundle.load("kbundle-out/demo.all.kbundle")
        kernels = kbundle.load("demo.kbundle", fallback=everything)
        scale("int32", 8)
    """
    gate.write({"workload.py": sample.workload(body)})
    assert "workload.py:4 (main on h100)" in gate.run("check", status=1).stdout


def test_a_call_that_gets_second_best_is_a_changed_choice(gate):
    report = gate.write({"workload.py": sample.workload("scale('float32', 8)")}).json(
        "check", status=1
    )
    (changed,) = report["changed"]
    assert "gets scale(T=float, THREADS=256)" in changed["message"]
    assert "choose scale(T=float, THREADS=128)" in changed["message"]


def test_a_new_shape_that_gets_its_first_choice_passes(gate):
    assert (
        gate.write({"workload.py": sample.workload("scale('float32', 13000)")}).json("check")[
            "changed"
        ]
        == []
    )


def test_rules_that_changed_since_shipping_fail_only_if_a_choice_does(gate):
    gate.edit("kbundle.toml", "[128, 256]", "[128, 256, 512]")
    gate.run("check")
    gate.edit("kbundle.toml", "[128, 256, 512]", "[512, 128, 256]")
    assert "changed choices: 1" in gate.fails("check")


def test_a_geometry_that_changed_since_shipping_fails(gate):
    gate.edit("kbundle.toml", "cdiv(n, THREADS)", "2 * cdiv(n, THREADS)")
    (changed,) = gate.json("check", status=1)["changed"]
    assert "launches it with grid (158, 1, 1), not (79, 1, 1)" in changed["message"]


def test_a_keep_rule_that_the_bundle_does_not_meet_fails(gate):
    gate.edit("kbundle.toml", "grid = 1", "grid = 1\nkeep = true")
    assert "lacks what `keep` asks for: fill for sm_90" in gate.fails("check")


def test_a_kernel_added_since_shipping_is_a_miss(gate):
    gate.edit("kbundle.toml", "kernels.fill", "kernels.newer")
    gate.write({"workload.py": sample.workload("kernels['newer'](kbundle.empty(8), 1)")})
    assert [miss["kernel"] for miss in gate.json("check", status=1)["misses"]] == ["newer"]


def test_a_miss_that_the_workload_expects_of_the_whole_build_is_not_blamed_on_pruning(project):
    body = """
        try:
            scale("float64", 8)
        except kbundle.KernelMissingError:
            scale("float32", 8)
    """
    assert sample.write(project, body).json("ship")["check"]["launches"] == 1


def test_a_failing_workload_or_an_outgrown_or_damaged_bundle_fails_the_gate(gate):
    gate.edit("kbundle.toml", "[compile]", 'max_size = "1 kB"\n[compile]')
    gate.write({"workload.py": "raise SystemExit(9)"})
    error = gate.fails("check")
    assert "status 9" in error
    assert "max_size is 1,000 bytes" in error
    data = bytearray((gate / sample.BUNDLE).read_bytes())
    data[70] ^= 1
    assert "damaged" in gate.write({sample.BUNDLE: bytes(data)}).fails("check")
