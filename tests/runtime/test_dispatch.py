import numpy as np
import pytest

import kbundle
from tests.runtime.probes import WINNERS


def threads(kernel, *args, device="h100"):
    with kbundle.dry_run(device):
        return kernel.resolve(*args).params["THREADS"]


def test_params_come_from_specialize_then_from_infer(kernels, double):
    scale, floats, ints = kernels["scale"], kbundle.empty(8), kbundle.empty(8, "int32")
    for x in [floats, ints] * 2:
        scale(x, 1.0, 8)
    scale.specialize(T="int")(floats.address, 1.0, 8)
    assert [launch.function.removeprefix("_Z5scaleI")[0] for launch in double.launches] == list(
        "fifii"
    )
    with pytest.raises(kbundle.ArgumentError, match="holds float32"):
        scale.specialize(T="int")(floats, 1.0, 8)


def test_a_param_that_nothing_settles_is_an_error(kernels):
    with pytest.raises(kbundle.ArgumentError, match=r"which STEP it needs \(1, 2\).*specialize"):
        kernels["tally"]()


@pytest.mark.parametrize(
    ("n", "bucket"),
    [(1000, 1024), (64, 64), (1, 64), (128, 64), (256, 1024), (4096, 16384), (10**6, 16384)],
)
def test_a_call_gets_its_buckets_winner_or_the_nearest_with_ties_to_the_larger(pruned, n, bucket):
    assert threads(kbundle.load(pruned)["scale"], kbundle.meta(n), 1.0, n) == WINNERS[bucket]


def test_specialize_beats_the_winner(everything):
    scale = kbundle.load(everything)["scale"].specialize(THREADS=np.int64(512))
    assert threads(scale, kbundle.meta(64), 1.0, 64) == 512
    assert scale.params == {"THREADS": 512}


def test_without_a_winner_the_first_declared_candidate_is_taken(pruned):
    scale = kbundle.load(pruned)["scale"]
    assert threads(scale, kbundle.meta(64), 1.0, 64, device="a100") == 128
    assert threads(scale, kbundle.meta(64, "int32"), 1.0, 64) == 128


def test_a_winner_that_where_rules_out_gives_way_to_the_next_nearest(folder, project):
    names = ["kbundle.toml", "tuning.json", *(path.name for path in folder.glob("*.cu"))]
    project.write({name: (folder / name).read_bytes() for name in names})
    project.edit("kbundle.toml", "tune_by =", 'where = ["THREADS < n"]\ntune_by =')
    scale = kbundle.jit(project.folder)["scale"]
    assert [threads(scale, kbundle.meta(n), 1.0, n) for n in (257, 256)] == [256, 64]


def test_where_and_pruning_skip_candidates(pruned, everything):
    widths = [32, 33, 128]
    for path, expected in [(everything, [32, 64, 128]), (pruned, [32, 128, 128])]:
        row = kbundle.load(path)["row"]
        assert [threads(row, kbundle.meta((1, width))) for width in widths] == expected


def test_a_candidate_beyond_the_devices_limits_is_skipped(pruned):
    hungry = kbundle.load(pruned)["hungry"]
    for device, kib in [("h100", 200), ("a100", 100), ("l4", 16)]:
        with kbundle.dry_run(device):
            assert hungry.resolve().params == {"KIB": kib}


def test_calls_that_differ_only_in_what_an_expression_reads_are_told_apart(kernels, double):
    x = kbundle.empty((4, 128))
    for _ in range(2):
        kernels["row"](x)
        kernels["row"](x[:2])
        kernels["row"](x.reshape(16, 32))
        kernels["vector"](x[0])
        kernels["vector"](x[0, 1:])
        kernels["vector"](x.address + 16)
        kernels["vector"](x.address + 8)
    rows = [(row.grid[0], row.block[0]) for row in double.launches if "row" in row.function]
    assert rows == [(4, 128), (2, 128), (16, 32)] * 2
    wide = ["Lb1" in launch.function for launch in double.launches if "vector" in launch.function]
    assert wide == [True, False] * 4


def test_a_missing_type_names_what_was_asked_what_there_is_and_the_fix(kernels):
    with pytest.raises(kbundle.KernelMissingError) as caught:
        kernels["scale"](kbundle.empty(8, "float64"), 1.0, 8)
    assert "probes.kbundle has no scale with T=double for sm_90 (it has T=float, T=int)" in str(
        caught.value
    )
    assert "add it to `keep`, then run `kbundle ship`" in str(caught.value)
    assert kernels.stats.misses == 1


def test_a_shape_that_no_shipped_candidate_fits_names_each_objection(kernels):
    with pytest.raises(kbundle.KernelMissingError) as caught:
        kernels["row"](kbundle.empty((1, 200)))
    for part in ["x.shape=(1, 200)", "THREADS=32: `x.shape[1] <= THREADS` is false", "THREADS=128"]:
        assert part in str(caught.value)


@pytest.mark.parametrize("value", [7, 128.0, "128"])
def test_a_value_that_the_recipe_does_not_list_is_a_miss(kernels, value):
    kernels["row"].specialize(THREADS=128)(x := kbundle.empty((1, 8)))
    with pytest.raises(kbundle.KernelMissingError, match=r"Add that value to kernels\.row"):
        kernels["row"].specialize(THREADS=value)(x)


def test_a_misspelt_name_gets_a_suggestion(kernels):
    with pytest.raises(kbundle.KernelMissingError, match="Did you mean 'scale'"):
        kernels["scales"]
    with pytest.raises(kbundle.ArgumentError, match="Did you mean 'THREADS'"):
        kernels["scale"].specialize(threads=64)


def test_an_operation_gets_the_kernel_fixed_to_the_candidate_for_its_own_arguments(kernels, double):
    @kernels["row"].operation
    def twice(row, x, *, label):
        row(x[:1, :8])
        row(x[1:2, :8])
        return label, row.params["THREADS"]

    results = [twice(kbundle.empty((2, width)), label=width) for width in (128, 32, 128)]
    assert results == [(128, 128), (32, 32), (128, 128)]
    assert [launch.block[0] for launch in double.launches] == [128, 128, 32, 32, 128, 128]
