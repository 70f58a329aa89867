import pytest

from tests import sample


@pytest.fixture
def rejecting(project):
    sample.write(project)
    project.edit("kernels.cu", "int i =", 'static_assert(THREADS != 128, "too few");\nint i =')
    return project


def test_every_candidate_is_built_for_every_target(project):
    sample.write(project).edit("kbundle.toml", '["sm_90"]', '["sm_80", "sm_90"]')
    assert project.json("build")["candidates"] == 10
    assert sample.shipped(project, sample.BUILD) == {
        (*candidate, target)
        for candidate in [
            ("fill",),
            *(("scale", t, n) for t in ("float", "int") for n in (128, 256)),
        ]
        for target in ("sm_80", "sm_90")
    }


def test_a_condition_on_parameters_alone_is_never_compiled(project):
    sample.write(project).edit("kbundle.toml", "n <= THREADS * 100", "T == 'int' or THREADS > 128")
    assert project.json("build")["candidates"] == 4


def test_the_bundle_keeps_what_the_compiler_said_of_each_kernel(project):
    sample.write(project).run("build")
    fill = project.json("inspect", sample.BUILD)["candidates"][0]
    assert (fill["signature"], fill["offsets"]) == (["float*", "float"], [0, 8])
    assert fill["registers"] > 0


def test_a_rejected_candidate_is_reported_and_cached_and_does_not_fail_the_build(
    rejecting, cold_cache
):
    first, again = rejecting.json("build"), rejecting.json("build")
    assert [item["params"] for item in first["failed"]] == [
        {"T": "float", "THREADS": 128},
        {"T": "int", "THREADS": 128},
    ]
    assert "kernels.cu(5): error: static assertion failed" in first["failed"][0]["message"]
    assert (again["compiled"], again["failed"]) == (0, first["failed"])
    assert "scale(T=int, THREADS=128) for sm_90" in rejecting.run("build").stdout


def test_a_rejected_default_gives_way_to_the_next_candidate_all_the_way_through(rejecting):
    rejecting.run("ship")
    assert sample.shipped(rejecting) == {("scale", "float", 256, "sm_90")}


def test_a_rejected_candidate_that_keep_wants_does_not_fail_the_gate(rejecting):
    rejecting.edit("kbundle.toml", "tune_by", "keep = true\ntune_by")
    assert rejecting.json("ship")["prune"]["candidates"] == 2


def test_a_trace_is_refused_when_a_rejection_has_come_or_gone_since(rejecting):
    rejecting.run("ship")
    rejecting.edit("kernels.cu", "THREADS != 128", "THREADS != 0")
    rejecting.run("build")
    assert "passed over candidates of scale that have changed" in rejecting.fails("prune")
    rejecting.run("replay")
    rejecting.edit("kernels.cu", "THREADS != 0", "THREADS != 128")
    rejecting.run("build")
    assert "which the compiler now rejects" in rejecting.fails("prune")


def test_a_kernel_that_target_left_out_says_so_when_it_is_called(project):
    sample.write(project, "kernels['fill'](kbundle.empty(8), 1)")
    project.edit("kbundle.toml", "grid = 1", 'grid = 1\ntargets = "90a"')
    project.run("build", "--target", "sm_90")
    assert "Run `kbundle build` without --target" in project.fails("replay")


def test_strict_fails_on_any_rejection(rejecting):
    assert "--strict" in rejecting.fails("build", "--strict")


def test_a_combination_with_no_candidate_left_fails_and_keeps_the_earlier_build(rejecting):
    rejecting.run("build")
    earlier = (rejecting / sample.BUILD).read_bytes()
    rejecting.edit("kernels.cu", "THREADS != 128", "T(0.5) > 0")
    assert "every candidate of scale(T=int) for sm_90" in rejecting.fails("build")
    assert (rejecting / sample.BUILD).read_bytes() == earlier


def test_target_builds_just_that_and_prune_then_asks_for_the_rest(project):
    sample.write(project).edit("kbundle.toml", '["sm_90"]', '["sm_80", "sm_90"]')
    assert project.json("build", "--target", "8.0")["candidates"] == 5
    assert [trace["device"] for trace in project.json("replay")["traces"]] == ["a100"]
    assert "`kbundle build` without --target" in project.fails("prune")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"kernels.cu"', '"kernel.cu"', "kernels.scale.source: there is no file kernel.cu"),
        ('["x", "value"]', '["x"]', "1 names are listed, but the kernel takes 2"),
        ("n <= THREADS * 100", "THREADS > 999", "kernels.scale.where: no candidate meets"),
        ("n <= THREADS * 100", "1 // (THREADS - 128)", "by zero"),
        ('"sm_90"', '"sm_99"', "cannot compile for sm_99"),
    ],
)
def test_a_recipe_that_cannot_be_built_is_bad_usage(project, old, new, complaint):
    sample.write(project).edit("kbundle.toml", old, new)
    assert complaint in project.fails("build", status=2)
