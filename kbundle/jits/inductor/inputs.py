"""Lists a graph's labelled inputs: what torch hashes that can shape it, and what torch omits."""

import dataclasses
import functools
import hashlib
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
import triton
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

Labelled = Iterator[tuple[str, object]]
_FIELDS = {
    "gm": "the graph",
    "torch_version": "the source of torch",
    "aot_config": "AOTAutograd's view of the arguments",
    "user_defined_triton_source": "a Triton kernel in the graph",
    "triton_kernel_source_codes": "a Triton kernel in an operator",
}
_APART = ("example_inputs", "system_info", "autograd_config", "cpp_runtime_thread_count")
"""The fields that are labelled part by part, or that only C++ for the CPU depends on."""
_IRRELEVANT = re.compile(
    r"^(cpp|aot_inductor|rocm|xpu|halide)\.|_(dir|path|cxx)$|^error_on_custom_op_aliasing$"
    r"|worker|subproc|compile_threads|(autograd|remote)_cache$"
)
"""The options that cannot shape the code for an NVIDIA GPU."""
_ATTENTION = {
    "flash_sdp_enabled": "the use of flash attention",
    "mem_efficient_sdp_enabled": "the use of efficient attention",
    "cudnn_sdp_enabled": "the use of cuDNN's attention",
    "math_sdp_enabled": "the use of math attention",
    "sdp_priority_order": "the order of the attention back ends",
    "overrideable_sdp_enabled": "the use of overridable attention",
    "fa3_sdp_enabled": "the use of FlashAttention 3",
    "fa4_sdp_enabled": "the use of FlashAttention 4",
    "math_sdp_allow_fp16_bf16_reduction": "the precision of math attention",
}
_SETTINGS = {
    name: f"torch's setting {name}"
    for name in (
        *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"),
        *("cudnn_depthwise_kernel", "cublas_allow_fp16_accumulation", "blas_preferred_backend"),
        *("cublaslt_prefer_grouped_gemm", "sm_carveout_experimental", "linalg_preferred_backend"),
        *("autograd_fallback_mode", "dtensor_allow_implicit_replication", "default_device"),
    )
}
"""Each setting's label, by what follows `torch._C._get_` in its getter. A release may lack some."""
_VARIABLES = ("TORCH_CUDNN_", "TORCH_BLAS_", "PYTORCH_REORDER_", "PYTORCH_SINK_", "AOTI_RUNTIME_")
_DISTRIBUTED = re.compile(rb"torch\.distributed|c10d|_dtensor|symm_mem|higher_order\.print")
_ATTENDS = re.compile(rb"attention|softmax|Softmax|ransformer")
"""Finds attention, or a softmax, which Inductor turns into attention between two products."""
_MESH = ("_device_type", "_layout", "_flatten_rank_map", "_mesh_dim_names", "_dim_group_names")


def labelled(details: Any, pickler: Any, nodes: list[Any]) -> dict[str, object]:
    """Return a graph's inputs by label. `details` is what torch hashes with `pickler`."""
    _know_meshes(pickler)
    pickled = []

    def spelled(value: object) -> object:
        if _is_plain(value):
            return repr(value) if isinstance(value, str) else value
        pickled.append(data := pickler.dumps(value))
        return f"#{hashlib.sha256(data).hexdigest()[:32]}"

    found = dict(_arguments(details.example_inputs, spelled))
    for name, value in vars(details).items():
        if name.startswith("inductor_config"):
            found |= _options("Inductor", value, spelled)
        elif name not in _APART:
            found[_FIELDS.get(name, f"torch's {name.strip('_')}")] = spelled(value)
    found |= _options("AOTAutograd", pickle.loads(torch._functorch.config.save_config()), spelled)
    found |= _options("FX", torch.fx.experimental._config.save_config_portable(), spelled)
    found |= {"the set-up of an autotuner": spelled([*_autotuners(nodes)]), **dict(_settings())}
    if config := getattr(details, "aot_config", None):
        found["the set of decompositions"] = sorted(map(str, config.decompositions or ()))
    if _ATTENDS.search(text := b"".join(pickled)):
        found |= _read(_ATTENTION)
    if _DISTRIBUTED.search(text) or torch._inductor.config.distributed_max_autotune_gemm:
        found |= _place_in_the_world()
        # DTensor remembers what a program's rule of sharding chose, so a trace may not run it.
        results: Iterator[Any] = (node.meta.get("example_value") for node in nodes)
        found["a placement"] = [str(r.placements) for r in results if hasattr(r, "placements")]
    return found


def _is_plain(value: object) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))  # type: ignore[call-overload]
    is_word = type(value) is str and "/" not in value
    return is_word or value is None or type(value) in (bool, int, float, torch.dtype)


def _options(owner: str, options: dict[str, Any], spelled: Callable[[Any], object]) -> Labelled:
    for name, value in options.items():
        if not _is_irrelevant(name):
            value = sorted(value, key=str) if isinstance(value, set | frozenset) else value
            yield f"{owner}'s option {name}", spelled(value)


_is_irrelevant = functools.cache(_IRRELEVANT.search)


def _arguments(arguments: list[Any], spelled: Callable[[Any], object]) -> Labelled:
    """Label each field of the tensors. A subclass, such as DTensor, counts as its inner tensors."""
    tensors, others, waiting = [], list[object](), [*arguments]
    for place, value in enumerate(waiting):
        if is_traceable_wrapper_subclass(value):
            names, context = value.__tensor_flatten__()
            waiting += [getattr(value, name) for name in names]
            outside = str(value.shape), str(value.stride()), value.requires_grad
            others.append((place, type(value), names, context, outside))
        elif type(value) is FakeTensor:
            tensors.append(torch._inductor.codecache.extract_tensor_metadata_for_cache_key(value))
        else:
            others.append((place, value))
    yield "an argument that is no plain tensor", spelled(others)
    for field in dataclasses.fields(tensors[0]) if tensors else ():
        values = [str(getattr(t, field.name)).removeprefix("torch.Size") for t in tensors]
        text = " ".join(values if len({*values}) > 1 else values[:1])
        yield f"an argument's {field.name}", text


def _know_meshes(pickler: Any) -> None:
    """Teach the pickler to leave out the `_hash` of meshes and specs, which differs by process."""
    if meshes := sys.modules.get("torch.distributed.device_mesh"):
        kind = meshes.DeviceMesh
        pickler.dispatch_table[kind] = lambda m: (kind, (str([vars(m).get(n) for n in _MESH]),))
    if specs := sys.modules.get("torch.distributed.tensor._dtensor_spec"):
        spec = specs.DTensorSpec
        pickler.dispatch_table[spec] = lambda s: (
            spec,
            (s.mesh, _without(vars(s), "mesh", "_hash")),
        )


def _without(fields: Mapping[str, Any], *names: str) -> str:
    return str({name: value for name, value in sorted(fields.items()) if name not in names})


def _autotuners(nodes: list[Any]) -> Iterator[list[object]]:
    table = torch._higher_order_ops.triton_kernel_wrap.kernel_side_table
    for number in (node.kwargs["kernel_idx"] for node in nodes if "kernel_idx" in node.kwargs):
        kernel = table.get_kernel(number)
        yield [getattr(kernel, name, None) for name in ("keys", "restore_value", "reset_to_zero")]


def _read(settings: dict[str, str]) -> Labelled:
    return ((label, getattr(torch._C, f"_get_{name}", str)()) for name, label in settings.items())


def _settings() -> Labelled:
    yield from _read(_SETTINGS)
    yield from ((name, value) for name, value in os.environ.items() if name.startswith(_VARIABLES))
    yield "the release of Triton", triton.__version__
    yield "the CUDA of torch", torch.version.cuda
    yield "torch's default_dtype", torch.get_default_dtype()
    yield "autocast", (torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda"))
    yield "the precision of convolutions", torch.backends.cudnn.conv.fp32_precision
    yield "the precision of RNNs", torch.backends.cudnn.rnn.fp32_precision
    yield "anomaly detection", torch.is_anomaly_enabled()
    yield "inference mode", torch.is_inference_mode_enabled()
    yield "the use of opt_einsum", torch.backends.opt_einsum.enabled
    yield "the strategy of opt_einsum", torch.backends.opt_einsum.strategy
    yield "Dynamo's option capture_scalar_outputs", torch._dynamo.config.capture_scalar_outputs


def _place_in_the_world() -> Labelled:
    """Label the rank and the groups. They shape only a graph with a collective, mesh or DTensor."""
    if dist.is_available() and dist.is_initialized():
        world = dist.distributed_c10d._world
        yield "the rank", dist.get_rank()
        yield "the world size", dist.get_world_size()
        groups = {name: [*world.pg_group_ranks.get(g, ())] for g, name in world.pg_names.items()}
        yield "the set of process groups", groups
