"""Compiles tiny graphs with cold caches, each after one change, and writes their generated code.

With no arguments, it compiles each as it is shipped. Given a number, it makes each change,
but of the settings only that many, which a seed picks.
"""

import argparse
import dataclasses
import functools
import json
import os
import random
import sys
import warnings
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy
import torch
import torch.distributed as dist
import torch.nn.functional as F
import triton
import triton.language as tl
from torch._dynamo.utils import counters
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._inductor import config, decomposition, lowering, pattern_matcher
from torch._inductor.codecache import FxGraphCache
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes import post_grad
from torch._inductor.graph import GraphLowering
from torch.distributed.tensor import DTensor, Replicate, Shard, debug, parallel
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

IS_SHIPPING = len(sys.argv) == 1
VALUE = 2 if IS_SHIPPING else 3
aten, backends = torch.ops.aten, torch.backends
SHIPPED, CHANGES = {}, {}


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def case(function):
    """It is shipped too, with another VALUE. It gets a stack that undoes what it changes."""
    SHIPPED[function.__name__] = CHANGES[function.__name__] = function


def run(function, *args, **options):
    result = torch.compile(function, fullgraph=True, **options)(*args)
    if result.requires_grad:
        result.backward(torch.ones_like(result))


# One of torch's settings changes.


def attention(_=None):
    q = ones(1, 2, 128, 64, dtype=torch.bfloat16)
    run(lambda q: F.scaled_dot_product_attention(q, q, q), q)


def layers(_=None):
    def function(x, weight):
        y = torch.einsum("ij,jk,kl->il", *[F.conv2d(x, weight)[0, 0, :, :8]] * 3)
        return F.dropout(y) + torch.ones(8, device="cuda")

    run(function, ones(1, 2, 8, 8), ones(2, 2, 1, 1))


def plain(_=None):
    run(lambda x: x.erfinv(), ones(64))


def trained(_=None):
    run(lambda x: x.erfinv(), ones(64, requires_grad=True))


@contextmanager
def setting(set_, value, before):
    set_(value)
    yield
    set_(before)


def assigned(owner, name, value):
    return setting(functools.partial(setattr, owner, name), value, getattr(owner, name))


def switched(name):
    before = getattr(torch._C, f"_get_{name}")()
    return setting(getattr(torch._C, f"_set_{name}"), not before, before)


def under(graph, name, change, *args, **kwargs):
    CHANGES[name] = lambda stack: (stack.enter_context(change(*args, **kwargs)), graph())


SHIPPED |= {"attention": attention, "layers": layers, "plain": plain, "trained": trained}
CHANGES |= SHIPPED
for name in ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"):
    under(attention, name, sdpa_kernel, getattr(SDPBackend, name))
ORDER = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
under(attention, "order", sdpa_kernel, [*ORDER, SDPBackend.MATH], set_priority=True)
under(plain, "no attention", sdpa_kernel, SDPBackend.MATH)
SETTINGS = {
    "tf32": (assigned, backends.cuda.matmul, "fp32_precision", "tf32"),
    "cudnn tf32": (assigned, backends.cudnn.conv, "fp32_precision", "ieee"),
    "einsum": (assigned, backends.opt_einsum, "enabled", False),
    "fill": (assigned, torch.utils.deterministic, "fill_uninitialized_memory", False),
    "deterministic": (setting, torch.use_deterministic_algorithms, True, False),
    "dtype": (setting, torch.set_default_dtype, torch.float64, torch.float32),
    "threads": (setting, torch.set_num_threads, 3, torch.get_num_threads()),
    "blas": (setting, backends.cuda.preferred_blas_library, "cublaslt", "default"),
    "linalg": (setting, backends.cuda.preferred_linalg_library, "cusolver", "default"),
    "float16": (torch.autocast, "cuda", torch.float16),
    "bfloat16": (torch.autocast, "cuda", torch.bfloat16),
    "device": (torch.device, "cuda"),
    "no_grad": (torch.no_grad,),
    "inference": (torch.inference_mode,),
    "anomaly": (torch.autograd.set_detect_anomaly, True),
    "fallback_random": (config.patch, "fallback_random", True),
    "size_asserts": (config.patch, "size_asserts", False),
    "cse": (torch._functorch.config.patch, "cse", False),
    "scalars": (torch._dynamo.config.patch, "capture_scalar_outputs", True),
    "duck": (torch.fx.experimental._config.patch, "use_duck_shape", False),
}
for name in dir(torch._C):
    # Every switch that this release has, listed by torch and not by kbundle.
    if name.startswith("_get_") and hasattr(torch._C, name.replace("_get_", "_set_", 1)):
        SETTINGS[name] = switched, name.removeprefix("_get_")
for name, (change, *args) in SETTINGS.items():
    try:
        if change is not switched or type(getattr(torch._C, name)()) is bool:
            under(layers, f"setting {name}", change, *args)
    except (TypeError, RuntimeError):
        pass


# A formula reads a value that changes.


@dataclasses.dataclass(slots=True)
class Slots:
    value: int


def imported():
    import helper

    return helper.value()


arguments, slots, scalar = argparse.Namespace(value=VALUE), Slots(VALUE), numpy.float32(VALUE)
value_cache, os.environ["VALUE"] = {"value": VALUE}, str(VALUE)
READS = {
    "argparse": lambda: arguments.value,
    "slots": lambda: slots.value,
    "numpy": lambda: float(scalar),
    "keyword": lambda *, value=VALUE: value,
    "environment": lambda: int(os.environ["VALUE"]),
    "cache": lambda: value_cache["value"],
    "file": lambda: Path("helper.py").read_text().count("1"),
    "imported": imported,
}


def operator(name):
    @torch.library.custom_op(f"own::{name}", mutates_args=())
    def own(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    own.register_fake(lambda x: torch.empty_like(x))
    return own


def formula(name, read, _):
    (own := operator(name)).register_autograd(lambda context, gradient: gradient * read())
    run(lambda x: own(x), ones(64, requires_grad=True))


for name, read in READS.items():
    SHIPPED[name] = CHANGES[name] = functools.partial(formula, name, read)
library = torch.library.Library("own", "FRAGMENT")


@case
def defined(_):
    library.define("defined(Tensor x) -> Tensor")
    library.impl("defined", torch.clone, "CompositeExplicitAutograd")
    torch.library.register_autograd("own::defined", lambda context, gradient: gradient * VALUE)
    run(lambda x: torch.ops.own.defined(x), ones(64, requires_grad=True))


@case
def late_backward(_):
    library.define("late(Tensor x) -> Tensor")
    library.impl("late", torch.clone, "CompositeExplicitAutograd")
    if not IS_SHIPPING:
        torch.library.register_autograd("own::late", lambda context, gradient: gradient * VALUE)
    run(lambda x: torch.ops.own.late(x) + x, ones(64, requires_grad=True))


@case
def composite(_):
    library.define("composite(Tensor x) -> Tensor")
    kernel = functools.partial(torch.mul, other=VALUE)
    library.impl("composite", kernel, "CompositeImplicitAutograd")
    run(lambda x: torch.ops.own.composite(x), ones(64))


@torch.compiler.allow_in_graph
def allowed(x):
    return x * VALUE


@case
def checkpointed(_):
    run(lambda x: checkpoint(lambda y: allowed(y), x, use_reentrant=False), ones(64))


@triton.jit
def scale(x, y, FACTOR: tl.constexpr):
    tl.store(y, tl.load(x) * FACTOR)


@case
def wrapped(_):
    @torch.library.triton_op("own::scaled", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        torch.library.wrap_triton(scale)[(1,)](x, y := torch.empty_like(x), VALUE)
        return y

    run(lambda x: scaled(x), ones(64))


@case
def fake(_):
    (own := operator("fake")).register_fake(lambda x: x.new_empty_strided((1, 64), (64 * VALUE, 1)))
    run(lambda x: own(x).size(0) * x + own(x).stride(0), ones(64))


@case
def opaque(_):
    own = operator("opaque")
    run(lambda x: own(x) + 1, ones(64))


# Code is given to torch: only in production, or at both ends with a value that changes.


def decomposed(stack):
    stack.enter_context(mock.patch.dict(decomposition.decompositions))
    decomposition.register_decomposition(aten.erfinv.default)(lambda x: x * VALUE)
    stack.callback(decomposition.fast_random_decomps.cache_clear)
    decomposition.fast_random_decomps.cache_clear()


def lowered(stack):
    stack.enter_context(mock.patch.dict(lowering.lowerings))
    lowering.register_lowering(aten.erfinv.default)(lambda x: lowering.mul(x, VALUE))


def fallen_back(stack):
    stack.enter_context(mock.patch.dict(lowering.lowerings))
    stack.callback(lowering.fallbacks.discard, aten.erfinv.default)
    lowering.make_fallback(aten.erfinv.default, warn=False)


def multiply(graph):
    for node in graph.find_nodes(op="call_function", target=aten.erfinv.default):
        node.target, node.args = aten.mul.Tensor, (*node.args, VALUE)


class Pass(CustomGraphPass):
    def __call__(self, graph):
        multiply(graph)

    def uuid(self):
        return "always the same"


def passed(stack):
    stack.enter_context(config.patch(post_grad_custom_post_pass=Pass()))


def matched(stack):
    patterns = post_grad.pass_patterns[1]
    stack.callback(patterns.patterns.pop, ("call_function", aten.erfinv.default))
    call = pattern_matcher.CallFunction(aten.erfinv.default, pattern_matcher.Arg())
    register = pattern_matcher.register_graph_pattern(call, pass_dict=patterns)
    register(lambda match, x: multiply(match.graph))


def patched(stack):
    def run_passes(graph, *args, **kwargs):
        multiply(graph.graph)

    compile_fx = sys.modules["torch._inductor.compile_fx"]
    stack.enter_context(mock.patch.object(compile_fx, "_recursive_post_grad_passes", run_passes))


def overridden(stack):
    stack.callback((own := torch.library.Library("aten", "IMPL"))._destroy)
    own.impl("erfinv", lambda x: x * VALUE, "AutogradCUDA")


CHANGES["overridden"] = lambda stack: (overridden(stack), trained())
for give in (decomposed, lowered, fallen_back, passed, matched, patched):
    CHANGES[f"only {give.__name__}"] = lambda stack, give=give: (give(stack), plain())
    if give is not fallen_back:
        name = f"both {give.__name__}"
        SHIPPED[name] = CHANGES[name] = lambda stack, give=give: (
            give(stack),
            run(lambda x: x.erfinv() + 1, ones(64)),
        )


# The rank or the world size changes. Every rank has its GPU as cuda:0.


def shard():
    mesh = dist.device_mesh.init_device_mesh("cuda", (size := dist.get_world_size(),))
    whole = DTensor.from_local(ones(512), mesh, [Replicate()], run_check=False)
    part = DTensor.from_local(ones(512 // size), mesh, [Shard(0)], run_check=False)
    run(lambda whole, part: whole * part, whole, part)


def gather():
    def function(a, b):
        a, b = (ops.all_gather_into_tensor(x, size, group) for x in (a, b))
        return ops.wait_tensor(a) + ops.wait_tensor(b)

    ops, size, group = torch.ops._c10d_functional, dist.get_world_size(), "0"
    run(function, ones(64), ones(64), options={"bucket_all_gathers_fx": "all"})


def tensor_parallel():
    mesh = dist.device_mesh.init_device_mesh("cuda", (dist.get_world_size(),))
    linears = (torch.nn.Linear(32, 32, bias=False, device="cuda") for _ in range(2))
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(
        torch.nn.Sequential(*linears), mesh, plan, src_data_rank=None
    )
    with torch.no_grad():
        run(model, ones(8, 32))


def as_rank(graph, rank, size, stack):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    stack.callback(dist.destroy_process_group)
    debug._clear_sharding_prop_cache()
    graph()


for graph in (gather, shard, tensor_parallel, plain):
    for rank, size in ((0, 2), (1, 2), (0, 4)):
        name = f"{graph.__name__} {rank} of {size}"
        CHANGES[name] = functools.partial(as_rank, graph, rank, size)
        if (rank, size) == (0, 2) and graph is not plain:
            SHIPPED[name] = CHANGES[name]


def outcome(change):
    torch._dynamo.reset()
    for cache in (FxGraphCache, AOTAutogradCache, counters):
        cache.clear()
    GraphLowering.save_output_code = (code := []).append
    with ExitStack() as stack, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        change(stack)
    return {
        "code": [*dict.fromkeys(code)],
        "hit": bool(counters["aot_autograd"]["autograd_cache_hit"]),
        "compiled": bool(counters["inductor"]["fxgraph_cache_miss"]),
        "saved": bool(counters["aot_autograd"]["autograd_cache_saved"]),
        "said": [str(w.message) for w in warned if "traced afresh" in str(w.message)],
    }


def chosen(count):
    settings = [name for name in CHANGES if name.startswith("setting ")]
    random.Random(0).shuffle(settings)
    others = [name for name in CHANGES if name not in settings]
    return others + settings[:count]


if __name__ == "__main__":
    if serving := sys.modules.get("kbundle.providers.captured.serving"):
        serving._MOST_CAUSES = len(CHANGES)
    changes = SHIPPED if IS_SHIPPING else {name: CHANGES[name] for name in chosen(int(sys.argv[1]))}
    outcomes = {name: outcome(change) for name, change in changes.items()}
    Path("outcomes.json").write_text(json.dumps(outcomes))
