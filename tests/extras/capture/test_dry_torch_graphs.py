"""A dry run gives Inductor the graphs, and runs the overrides, that a GPU would."""

import contextlib
import gc
import os
import warnings

import pytest
import torch
import torch.nn.functional as F

from tests.extras.capture.scenarios import Group

eager = Group()
tracing = Group(zeros=True)


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


@contextlib.contextmanager
def overriding(**kernels):
    """Yields the names of the kernels that have run."""
    ran = []

    def noting(name, kernel):
        def noted(*args, **kwargs):
            assert torch.empty(1, device="cuda").is_cuda
            ran.append(name)
            return kernel(*args, **kwargs)

        return noted

    library = torch.library.Library("aten", "IMPL", "CUDA")
    with warnings.catch_warnings(action="ignore"):
        for name, kernel in kernels.items():
            library.impl(name, noting(name, kernel))
    try:
        yield ran
    finally:
        library._destroy()


def like_first(x, *args, **kwargs):
    return torch.empty_like(x)


COMPOSITES = {
    "rms_norm": lambda x: F.rms_norm(x, (8,)),
    "conv2d": lambda x: F.conv2d(x, x),
    "pad": lambda x: F.pad(x, (1, 1)),
    "square": torch.square,
    "scaled_dot_product_attention": lambda x: F.scaled_dot_product_attention(x, x, x),
}


@eager
def test_an_override_of_a_composite_runs_on_cuda_only_and_until_it_is_removed():
    contexts = (torch.enable_grad, torch.no_grad, torch.inference_mode)
    for context in (*contexts, lambda: torch.autocast("cuda")):
        for device, needs_grad in (("cuda", False), ("cuda", True), ("cpu", True)):
            x = torch.ones(1, 1, 8, 8, device=device, requires_grad=needs_grad)
            with context():
                with overriding(**dict.fromkeys(COMPOSITES, like_first)) as ran:
                    assert all(call(x).device == x.device for call in COMPOSITES.values())
                assert all(call(x).device == x.device for call in COMPOSITES.values())
            assert ran == (list(COMPOSITES) if device == "cuda" else [])


@eager
def test_autograd_follows_what_an_override_of_a_composite_calls():
    class Fivefold(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 5)
        backward = staticmethod(lambda ctx, grad: grad * 5)

    x = ones(8, requires_grad=True)
    with overriding(square=lambda x: x * 3, rms_norm=lambda x, *_: Fivefold.apply(x)):
        (x.square() + F.rms_norm(x, (8,))).sum().backward()
    assert x.grad.is_cuda
    assert x.grad.tolist() == [8] * 8


@eager
def test_an_override_is_reached_through_other_operators_and_from_itself():
    def square(x):
        return x.flatten().square() if x.ndim > 1 else x

    for context in (torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cuda")):
        with context(), overriding(matmul=like_first, mm=like_first, square=square) as ran:
            F.linear(x := ones(8, 8), x), x.mm(x), x.square()
        assert ran == ["matmul", "mm", "square", "square"]


@eager
def test_an_override_hands_a_call_to_the_kernel_that_it_replaced():
    for name, expected in (("square", 9), ("neg", -3)):
        ran, libraries = [], []
        for layer in ("first", "second"):
            replaced = torch.library.get_kernel(f"aten::{name}", "CUDA")

            def kernel(keys, x, layer=layer, replaced=replaced, ran=ran):
                ran.append(layer)
                return replaced.call_boxed(keys, x)

            libraries.append(torch.library.Library("aten", "IMPL"))
            libraries[-1].impl(name, kernel, "CUDA", with_keyset=True, allow_override=True)
        assert getattr(torch, name)(ones(1) * 3).item() == expected
        del libraries
        gc.collect()
        assert getattr(torch, name)(ones(1) * 3).item() == expected
        assert ran == ["second", "first"]


@eager
def test_a_custom_operator_takes_its_cuda_kernel_before_its_composite_one():
    with torch.library._scoped_library("scaling", "DEF") as library:
        library.define("scale(Tensor x) -> Tensor")
        library.impl("scale", lambda x: x * 2, "CUDA")
        library.impl("scale", lambda x: x * 3, "CompositeImplicitAutograd")
        for context in (torch.enable_grad, torch.inference_mode):
            with context():
                assert torch.ops.scaling.scale(ones(1)).item() == 2
                assert torch.ops.scaling.scale(torch.ones(1)).item() == 3


@eager
def test_small_primitives_are_computed():
    prims = torch.ops.prims
    converted = prims.convert_element_type(ones(2) * 7, torch.int32)
    moved = prims.device_put(torch.ones(2), converted.device)
    assert (converted.is_cuda, converted.tolist()) == (True, [7, 7])
    assert (moved.is_cuda, moved.tolist()) == (True, [1, 1])


def traced(function, *args):
    """The result, and a list that takes the forward graph and then the backward one."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return make_boxed_func(graph)

    torch._dynamo.reset()
    backend = aot_autograd(fw_compiler=keep)
    return torch.compile(function, backend=backend, fullgraph=True)(*args), graphs


def dtypes(graph, name):
    nodes = (node for node in graph.graph.nodes if str(node.target).startswith(f"aten.{name}."))
    return {node.meta["val"].dtype for node in nodes}


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(16, 64)
        self.norm = torch.nn.LayerNorm(64)
        self.mix = torch.nn.Linear(64, 192)

    def forward(self, tokens):
        x = self.embed(tokens)
        q, k, v = self.mix(self.norm(x)).unsqueeze(1).split(64, -1)
        x = x + F.gelu(F.scaled_dot_product_attention(q, k, v, is_causal=True)).squeeze(1)
        return F.cross_entropy(F.linear(x, self.embed.weight).flatten(0, 1), tokens.flatten())


@tracing
def test_a_model_is_traced_under_autocast_forward_and_backward():
    model, tokens = Block().cuda(), ones(2, 8, dtype=torch.int64)
    with torch.autocast("cuda", torch.bfloat16):
        outside = traced(model, tokens)
    inside = traced(torch.autocast("cuda", torch.float16)(lambda x: model(x)), tokens)
    for (loss, graphs), dtype in ((outside, torch.bfloat16), (inside, torch.float16)):
        loss.backward()
        assert loss.dtype == torch.float32
        assert [dtypes(graph, "mm") for graph in graphs] == [{dtype}, {dtype}]
    assert all(p.grad.is_cuda and p.grad.dtype == torch.float32 for p in model.parameters())


@tracing
def test_a_list_of_indices_is_traced_on_the_device():
    result, (graph,) = traced(lambda a: a[:, [0, 2]] * 2, ones(1, 4))
    assert "lift_fresh_copy" in graph.code
    assert "_to_copy" not in graph.code
    assert result.tolist() == [[2, 2]]


@tracing
def test_cudnn_attention_takes_only_the_dropout_that_torch_gives_it():
    q = ones(2, 2, 16, 64, dtype=torch.bfloat16)
    for rate, name in (
        (0.125, "cudnn"),
        (0.1, "flash" if torch.__version__ >= "2.12" else "cudnn"),
    ):
        _, (graph,) = traced(lambda q, p: F.scaled_dot_product_attention(q, q, q, None, p), q, rate)
        assert f"_scaled_dot_product_{name}_attention" in graph.code


@tracing
def test_a_constant_is_traced_on_the_device_and_not_copied_there():
    _, (graph,) = traced(lambda x: x * torch.tensor(2.0, device="cuda"), ones(4))
    assert "lift_fresh_copy" in graph.code
    assert "_to_copy" not in graph.code


@tracing
def test_a_graph_for_the_host_does_not_serve_a_cuda_tensor():
    devices = []

    def backend(graph, inputs):
        devices.append(inputs[0].device.type)
        return graph

    compiled = torch.compile(lambda x: x + 1, backend=backend)
    for device in ("cpu", "cuda", "cuda", "cpu"):
        compiled(torch.ones(4, device=device))
    assert devices == ["cpu", "cuda"]


@tracing
def test_state_that_dynamo_makes_as_it_traces_is_on_the_device():
    weight = ones(4, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimiser = torch.optim.AdamW([weight])
    torch.compile(optimiser.step, backend="eager")()
    assert {value.device.type for value in optimiser.state[weight].values()} == {"cuda"}


class Generated(BaseException):
    """Carries Inductor's code out of a compile, which spares running Triton."""


def generated(function, *args, compiler=torch.compile):
    from torch._inductor.graph import GraphLowering

    def stop(graph):
        raise Generated(graph.codegen()[0].value)

    torch._dynamo.reset()
    options = torch._inductor.config.patch(compile_threads=1, fx_graph_cache=False)
    with pytest.MonkeyPatch.context() as patch, options:
        patch.setattr(GraphLowering, "compile_to_module", stop)
        patch.setattr("torch.utils._triton.triton_hash_with_backend", lambda: "none")
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", os.path.abspath("inductor"))
        with pytest.raises(Generated) as stopped:
            compiler(function)(*args)
    return str(stopped.value)


def plus_seven(x):
    return x.sin() + torch.full((64,), 7.0, device=x.device).to(torch.int32)


@tracing
def test_inductor_folds_real_constants():
    assert "7.0" in generated(plus_seven, ones(64))
    assert "@triton.jit" in generated(lambda x: (x.long() * 0).cos(), ones(64))
    assert "2.5" in generated(lambda a: a * torch.tensor(2.5).to(a.device), ones(64))


@tracing
def test_a_made_up_value_never_reaches_inductor_even_as_zero():
    unknown = torch.empty((), device="cuda")
    assert unknown.item() == 0
    as_number = torch.compiler.assume_constant_result(lambda: unknown.item())
    with pytest.raises(torch._dynamo.exc.InternalTorchDynamoError, match="value that it made up"):
        generated(lambda x: x + as_number(), ones(64))

    graph = torch.fx.Graph()
    operands = graph.placeholder("x"), graph.get_attr("held")
    graph.output((graph.call_function(torch.ops.aten.add.Tensor, operands),))
    holder = torch.fx.GraphModule({"held": None}, graph)
    # As a buffer, it would become an input.
    holder.held = torch.empty(4, device="cuda")
    with pytest.raises(torch._inductor.exc.InductorError, match="value that it made up"):
        generated(holder, ones(4), compiler=lambda f: lambda x: torch._inductor.compile(f, [x]))

    failed = torch._dynamo.exc.BackendCompilerFailed
    with overriding(cos=like_first), pytest.raises(failed, match="value that it made up"):
        generated(lambda x: x + torch.full_like(x, 7).cos(), ones(64))
