"""One Llama-style decoder layer over one sequence, built from the kernels of kbundle.toml."""

from collections.abc import Callable
from dataclasses import dataclass

import kbundle
from kbundle import Array, Kernel, Library

# With more tokens than this, a projection has enough rows to fill the tiled GEMM.
SPLIT_K_MAX_TOKENS = 8


@dataclass(frozen=True, kw_only=True)
class Config:
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    max_context: int
    eps: float = 1e-5
    theta: float = 500_000.0

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each field of `Weights`. Matrices are (outputs, inputs), as in PyTorch."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            "attention_norm": (self.hidden,),
            "query": (queries, self.hidden),
            "key": (keys, self.hidden),
            "value": (keys, self.hidden),
            "output": (self.hidden, queries),
            "mlp_norm": (self.hidden,),
            "gate": (self.intermediate, self.hidden),
            "up": (self.intermediate, self.hidden),
            "down": (self.hidden, self.intermediate),
        }


@dataclass(frozen=True, kw_only=True)
class Weights:
    attention_norm: Array
    query: Array
    key: Array
    value: Array
    output: Array
    mlp_norm: Array
    gate: Array
    up: Array
    down: Array


def split_k_matmul(kernels: Library) -> Callable[..., None]:
    """Returns `matmul(a, b, c, m, n, k)`, which sets c = a @ b.T in two launches."""

    @kernels["gemm_split_k"].operation
    def matmul(gemm: Kernel, a: Array, b: Array, c: Array, m: int, n: int, k: int) -> None:
        splits = int(gemm.params["SPLIT_K"])
        parts = kbundle.empty((splits, m, n), "float32")
        gemm(a, b, parts, m, n, k)
        kernels["sum_parts"](parts, c, m * n, splits)

    return matmul


class Layer:
    """Attention and a SwiGLU feed-forward block, with the layer's own key and value cache."""

    def __init__(self, kernels: Library, config: Config, weights: Weights) -> None:
        self.config = config
        self.weights = weights
        self.dtype = weights.query.dtype
        cache = (config.max_context, config.kv_heads, config.head_dim)
        self.keys = kbundle.empty(cache, self.dtype)
        self.values = kbundle.empty(cache, self.dtype)

        self._gemm = kernels["gemm"].specialize(TRANS_B=False)
        self._gemm_transposed = kernels["gemm"].specialize(TRANS_B=True)
        self._split_k = split_k_matmul(kernels)
        self._rmsnorm = kernels["rmsnorm"]
        self._rope = kernels["rope"].specialize(INTERLEAVED=False)
        self._softmax = kernels["softmax"]
        self._swiglu = kernels["swiglu"]
        self._residual_add = kernels["residual_add"]

    def __call__(self, x: Array, position: int) -> None:
        """Updates x, (tokens, hidden), in place. The cache holds the `position` earlier tokens."""
        config, weights = self.config, self.weights
        tokens = x.shape[0]
        context = position + tokens
        if context > config.max_context:
            raise ValueError(f"{context} tokens do not fit a cache of {config.max_context}")

        normed = self._empty(tokens, config.hidden)
        update = self._empty(tokens, config.hidden)
        queries = self._empty(tokens, config.heads, config.head_dim)
        mixed = self._empty(tokens, config.heads, config.head_dim)
        scores = self._empty(config.heads, tokens, context)
        new_keys = self.keys[position:context]

        self._rmsnorm(x, weights.attention_norm, normed, tokens, config.hidden, config.eps)
        self._project(normed, weights.query, queries)
        self._project(normed, weights.key, new_keys)
        self._project(normed, weights.value, self.values[position:context])
        self._rope(queries, config.heads, config.head_dim, position, config.theta)
        self._rope(new_keys, config.kv_heads, config.head_dim, position, config.theta)
        for kernel, arguments in self._attention(queries, scores, mixed):
            kernel(*arguments)
        self._project(mixed, weights.output, update)
        self._residual_add(x, update, x.size)

        gate, up, activated = (self._empty(tokens, config.intermediate) for _ in range(3))
        self._rmsnorm(x, weights.mlp_norm, normed, tokens, config.hidden, config.eps)
        self._project(normed, weights.gate, gate)
        self._project(normed, weights.up, up)
        self._swiglu(gate, up, activated, gate.size)
        self._project(activated, weights.down, update)
        self._residual_add(x, update, x.size)

    def warm(self, tokens: int, context: int) -> None:
        """Loads the kernels whose choice depends on the context's length, and launches nothing."""
        config = self.config
        queries = kbundle.meta((tokens, config.heads, config.head_dim), self.dtype)
        scores = kbundle.meta((config.heads, tokens, context), self.dtype)
        for kernel, arguments in self._attention(queries, scores, queries):
            kernel.warm(*arguments)

    def _attention(
        self, queries: Array, scores: Array, mixed: Array
    ) -> list[tuple[Kernel, tuple[Array | float, ...]]]:
        """The calls that set mixed = softmax(queries @ keys.T) @ values, batched over the heads."""
        heads, tokens, context = scores.shape
        dim = self.config.head_dim
        group = heads // self.config.kv_heads
        query_row, cache_row = heads * dim, self.config.kv_heads * dim
        # fmt: off
        return [
            (self._gemm_transposed, (
                queries, self.keys, scores, tokens, context, dim,
                query_row, cache_row, context, heads, group, dim, dim, tokens * context,
            )),
            (self._softmax, (scores, tokens, context, dim**-0.5)),
            (self._gemm, (
                scores, self.values, mixed, tokens, dim, context,
                context, cache_row, query_row, heads, group, tokens * context, dim, dim,
            )),
        ]
        # fmt: on

    def _project(self, x: Array, weight: Array, out: Array) -> None:
        """out = x @ weight.T, with one row for each token."""
        m, (n, k) = x.shape[0], weight.shape
        if m <= SPLIT_K_MAX_TOKENS:
            self._split_k(x, weight, out, m, n, k)
        else:
            self._gemm_transposed(x, weight, out, m, n, k, k, k, n, 1, 1, 0, 0, 0)

    def _empty(self, *shape: int) -> Array:
        return kbundle.empty(shape, self.dtype)
