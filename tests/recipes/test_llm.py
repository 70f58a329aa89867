import importlib.util
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import kbundle
from tests.recipes import reference
from tests.recipes.reference import DTYPES, assert_close, wide

pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)

TILES = [
    {"BM": bm, "BN": bn, "BK": bk}
    for bm in (128, 64, 16)
    for bn, bk in ((128, 16), (64, 16), (64, 32))
]


def label(tuned):
    return ",".join(f"{name}={value}" for name, value in tuned.items()) or "default"


@pytest.fixture(scope="module")
def model():
    """The recipe's layer.py, which is in no package."""
    path = Path(__file__).parents[2] / "recipes" / "llm" / "layer.py"
    spec = importlib.util.spec_from_file_location("layer", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def output(upload, dtype):
    """Makes an array of NaN, so that an element left unwritten fails the comparison."""
    return lambda *shape: upload(np.full(shape, np.nan, dtype))


@pytest.mark.parametrize("transposed", [False, True], ids=["nn", "nt"])
@pytest.mark.parametrize("tile", TILES, ids=label)
def test_gemm_matches_numpy_with_every_edge_ragged(llm, upload, normal, output, tile, transposed):
    m, n, k = 133, 141, 71
    a, b, c = normal(m, k), normal(k, n, scale=k**-0.5), output(m, n)
    stored = b.T if transposed else b
    gemm = llm["gemm"].specialize(TRANS_B=transposed, **tile)
    gemm(upload(a), upload(stored), c, m, n, k, k, stored.shape[1], n, 1, 1, 0, 0, 0)
    assert_close(c.to_numpy(), wide(a) @ wide(b))


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (2, 3, 0), (128, 128, 32)])
def test_gemm_handles_degenerate_and_exact_sizes(llm, upload, normal, output, m, n, k):
    a, b, c = normal(m, 32), normal(32, n, scale=0.2), output(m, n)
    llm["gemm"].specialize(TRANS_B=False)(upload(a), upload(b), c, m, n, k, 32, n, n, 1, 1, 0, 0, 0)
    assert_close(c.to_numpy(), wide(a[:, :k]) @ wide(b[:k]))


def test_batched_gemm_shares_each_b_within_its_group(llm, upload, normal, output):
    m, n, k, batch, group = 5, 19, 22, 6, 3
    a, b = normal(m, batch, k), normal(n, batch // group, k, scale=k**-0.5)
    c = output(m, batch, n)
    leading = (batch * k, batch // group * k, batch * n)
    gemm = llm["gemm"].specialize(TRANS_B=True)
    gemm(upload(a), upload(b), c, m, n, k, *leading, batch, group, k, k, n)
    expected = np.einsum("mbk,nbk->mbn", wide(a), np.repeat(wide(b), group, axis=1))
    assert_close(c.to_numpy(), expected)


@pytest.mark.parametrize(
    "tuned",
    [
        {"SPLIT_K": 1, "ROWS": 4, "VEC": 8},
        {"SPLIT_K": 2, "ROWS": 1, "VEC": 8},
        {"SPLIT_K": 4, "ROWS": 4, "VEC": 1},
        {"SPLIT_K": 8, "ROWS": 1, "VEC": 1},
    ],
    ids=label,
)
@pytest.mark.parametrize("k", [8, 1096])
def test_split_k_parts_add_up_to_the_product(llm, upload, normal, output, tuned, k):
    m, n, splits = 6, 7, tuned["SPLIT_K"]
    a, b, c = normal(m, k), normal(n, k, scale=k**-0.5), output(m, n)
    parts = upload(np.full((splits, m, n), np.nan, np.float32))
    llm["gemm_split_k"].specialize(**tuned)(upload(a), upload(b), parts, m, n, k)
    llm["sum_parts"](parts, c, m * n, splits)
    assert_close(c.to_numpy(), wide(a) @ wide(b).T)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 9, 512), (3, 5, 77), (8, 35, 40)])
def test_split_k_operation_matches_numpy(llm, model, upload, normal, output, m, n, k):
    a, b, c = normal(m, k), normal(n, k, scale=k**-0.5), output(m, n)
    model.split_k_matmul(llm)(upload(a), upload(b), c, m, n, k)
    assert_close(c.to_numpy(), wide(a) @ wide(b).T)


@pytest.mark.parametrize(
    ("cols", "tuned"),
    [
        (1, {}),
        (1024, {}),
        (1025, {}),
        (9001, {}),
        (1999, {"THREADS": 128, "ITEMS": 16}),
        (333, {"THREADS": 512, "ITEMS": 8}),
    ],
    ids=lambda value: label(value) if isinstance(value, dict) else None,
)
def test_rmsnorm_matches_numpy(llm, upload, normal, output, cols, tuned):
    x, w, y = normal(3, cols), normal(cols), output(3, cols)
    x[1] = 0
    llm["rmsnorm"].specialize(**tuned)(upload(x), upload(w), y, 3, cols, 0.25)
    assert_close(y.to_numpy(), reference.rmsnorm(x, w, 0.25), noise=2e-5)


@pytest.mark.parametrize(
    ("queries", "keys", "tuned"),
    [
        (1, 1, {}),
        (9, 9, {}),
        (3, 513, {}),
        (1, 8193, {}),
        (4, 1001, {"THREADS": 256, "ITEMS": 4}),
        (2, 77, {"THREADS": 512, "ITEMS": 8}),
    ],
    ids=lambda value: label(value) if isinstance(value, dict) else None,
)
def test_softmax_matches_numpy_under_the_causal_mask(llm, upload, normal, queries, keys, tuned):
    scores = normal(2, queries, keys, scale=4)
    result = upload(scores)
    llm["softmax"].specialize(**tuned)(result, queries, keys, 0.5)
    assert_close(result.to_numpy(), reference.causal_softmax(scores, 0.5), noise=1e-6)


def test_softmax_survives_huge_scores_and_ignores_masked_ones(llm, upload, dtype):
    result = upload(np.array([[[-30000, np.nan], [30000, 30000]]], dtype))
    llm["softmax"](result, 2, 2, 1.0)
    assert_close(result.to_numpy(), np.array([[[1, 0], [0.5, 0.5]]]))


@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
@pytest.mark.parametrize(
    ("heads", "head_dim", "position", "warps"), [(1, 2, 0, 4), (11, 80, 17, 4), (9, 128, 8000, 8)]
)
def test_rope_matches_numpy(llm, upload, normal, interleaved, heads, head_dim, position, warps):
    x = normal(3, heads, head_dim)
    result = upload(x)
    rope = llm["rope"].specialize(INTERLEAVED=interleaved, WARPS=warps)
    rope(result, heads, head_dim, position, 10000.0)
    expected = reference.rope(x, position, 10000.0, interleaved=interleaved)
    # The rounding error of a float32 angle grows with the angle.
    assert_close(result.to_numpy(), expected, noise=1e-5 + 1e-6 * position)


@pytest.mark.parametrize(("count", "vec"), [(2056, 8), (2052, 4), (2051, 1)])
@pytest.mark.parametrize("threads", [128, 512])
def test_swiglu_matches_numpy_with_the_widest_loads_that_fit(
    llm, upload, normal, output, count, vec, threads
):
    gate, up, out = normal(count, scale=2), normal(count), output(count)
    gate[:2] = -200, 0
    swiglu = llm["swiglu"].specialize(THREADS=threads)
    arguments = upload(gate), upload(up), out, count
    swiglu(*arguments)
    assert swiglu.resolve(*arguments).params["VEC"] == vec
    assert_close(out.to_numpy(), reference.swiglu(gate, up))


def test_swiglu_takes_a_misaligned_view(llm, upload, normal, output):
    gate, up, out = normal(65), normal(64), output(64)
    arguments = upload(gate)[1:], upload(up), out, 64
    assert llm["swiglu"].resolve(*arguments).params["VEC"] == 1
    llm["swiglu"](*arguments)
    assert_close(out.to_numpy(), reference.swiglu(gate[1:], up))


@pytest.mark.parametrize("count", [1, 777, 400_001])
def test_residual_add_matches_numpy(llm, upload, normal, count):
    x, update = normal(count), normal(count)
    result = upload(x)
    llm["residual_add"](result, upload(update), count)
    assert_close(result.to_numpy(), wide(x) + wide(update))


def test_layer_run_in_pieces_matches_numpy_on_the_whole_sequence(llm, model, upload, normal, dtype):
    config = model.Config(
        hidden=72, intermediate=100, heads=6, kv_heads=2, head_dim=16, max_context=40, theta=100.0
    )
    weights = {
        name: normal(*shape, scale=shape[1] ** -0.5 if len(shape) == 2 else 1)
        for name, shape in config.weight_shapes().items()
    }
    layer = model.Layer(llm, config, model.Weights(**{k: upload(v) for k, v in weights.items()}))
    x = normal(35, config.hidden)
    result = upload(x)

    # A prompt, a second chunk of it, a few tokens at once, then single tokens.
    for start, end in [(0, 19), (19, 30), (30, 33), (33, 34), (34, 35)]:
        layer(result[start:end], start)

    # Every intermediate array is rounded to the storage type.
    noise = 1e-5 + 10 * float(ml_dtypes.finfo(dtype).eps)
    assert_close(result.to_numpy(), reference.layer(x, weights, config), noise=noise)


def test_warming_powers_of_two_covers_the_context_lengths_between(llm_build, model, dtype):
    config = model.Config(
        hidden=64, intermediate=64, heads=4, kv_heads=2, head_dim=16, max_context=4096
    )
    with kbundle.dry_run("sm_90"):
        shapes = config.weight_shapes()
        weights = {name: kbundle.empty(shape, dtype.name) for name, shape in shapes.items()}
        layer = model.Layer(kbundle.load(llm_build), config, model.Weights(**weights))
        x = kbundle.empty((1, config.hidden), dtype.name)
        with kbundle.record() as shipped:
            layer(x, 0)
            for exponent in range(13):
                layer.warm(tokens=1, context=2**exponent)
        with kbundle.record() as served:
            for position in range(0, config.max_context, 91):
                layer(x, position)
    assert served.hashes <= shipped.hashes
