"""What the example kernels should compute, in float64 NumPy."""

import ml_dtypes
import numpy as np

DTYPES = [np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]


def wide(array):
    return np.asarray(array).astype(np.float64)


def assert_close(actual, expected, *, noise=1e-5):
    """Allows one rounding to the type of `actual`, plus `noise` for the float32 arithmetic."""
    assert actual.shape == expected.shape
    rounding = float(ml_dtypes.finfo(actual.dtype).eps) / 2
    np.testing.assert_allclose(wide(actual), expected, rtol=rounding, atol=noise, equal_nan=False)


def rmsnorm(x, weight, eps):
    x = wide(x)
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * wide(weight)


def causal_softmax(scores, scale):
    queries, keys = scores.shape[-2:]
    logits = np.where(np.tri(queries, keys, keys - queries), wide(scores) * scale, -np.inf)
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def rope(x, position, theta, *, interleaved=False):
    x = wide(x)
    tokens, _, dim = x.shape
    angles = np.outer(position + np.arange(tokens), theta ** (-np.arange(0, dim, 2) / dim))
    first, second = np.s_[0::2, 1::2] if interleaved else np.s_[: dim // 2, dim // 2 :]
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)[:, None]
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def swiglu(gate, up):
    gate = wide(gate)
    return gate / (1 + np.exp(-gate)) * wide(up)


def layer(x, weights, config):
    """A whole sequence at once, with no cache."""
    x, w = wide(x), {name: wide(value) for name, value in weights.items()}
    tokens = len(x)

    normed = rmsnorm(x, w["attention_norm"], config.eps)
    q, k, v = (
        (normed @ w[name].T).reshape(tokens, -1, config.head_dim)
        for name in ("query", "key", "value")
    )
    q, k = rope(q, 0, config.theta), rope(k, 0, config.theta)
    k, v = (np.repeat(array, config.heads // config.kv_heads, axis=1) for array in (k, v))
    attention = causal_softmax(np.einsum("qhd,khd->hqk", q, k), config.head_dim**-0.5)
    x = x + np.einsum("hqk,khd->qhd", attention, v).reshape(tokens, -1) @ w["output"].T

    normed = rmsnorm(x, w["mlp_norm"], config.eps)
    return x + swiglu(normed @ w["gate"].T, normed @ w["up"].T) @ w["down"].T
