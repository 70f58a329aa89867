"""Fills in the driver's structures for launches and tensor maps, without calling the driver."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from kbundle.model.code import Dim3
from kbundle.runtime.devices.device import Node
from kbundle.runtime.devices.geometry import ONE, Geometry
from kbundle.runtime.devices.tensor_maps import TensorMap


def set_geometry(config: Any, geometry: Geometry) -> Any:
    block = ONE if geometry.counts_clusters else geometry.block
    config.gridDimX, config.gridDimY, config.gridDimZ = geometry.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = block
    config.sharedMemBytes = geometry.shared
    return config


def grid_setter(config: Any) -> Callable[[Dim3], None]:
    def set_grid(grid: Dim3) -> None:
        config.gridDimX, config.gridDimY, config.gridDimZ = grid

    return set_grid


def node_params(node: Node) -> Any:
    params = set_geometry(cu.CUDA_KERNEL_NODE_PARAMS(), node.geometry)
    params.func, params.kernelParams = node.function, node.parameters
    return params


def encoding_of(described: TensorMap) -> tuple[Any, ...]:
    """Return the driver function that encodes a tensor map, followed by its arguments."""
    head = (
        cu.CUtensorMapDataType(described.data_type),
        len(described.shape),
        described.address,
        [*map(cu.cuuint64_t, described.shape)],
        [*map(cu.cuuint64_t, described.byte_strides or [described.span + described.itemsize])],
    )
    tail = (
        [*map(cu.cuuint32_t, described.steps)],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle(described.swizzle),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill(int(described.fills_with_nan)),
    )
    if described.corners:
        corners = map(list, described.corners)
        return cu.cuTensorMapEncodeIm2col, *head, *corners, *described.box, *tail
    return cu.cuTensorMapEncodeTiled, *head, [*map(cu.cuuint32_t, described.box)], *tail


def node_id(attribute: Any) -> Any:
    return cu.CUkernelNodeAttrID(int(attribute.id))


def attributes_of(geometry: Geometry, *, dependent: bool) -> list[Any]:
    attributes = []

    def add(name: str) -> Any:
        attributes.append(attribute := cu.CUlaunchAttribute())
        attribute.id = getattr(cu.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        return attribute.value

    if geometry.cluster and not geometry.counts_clusters:
        cluster = add("CLUSTER_DIMENSION").clusterDim
        cluster.x, cluster.y, cluster.z = geometry.cluster
    if geometry.spread:
        policy = cu.CUclusterSchedulingPolicy.CU_CLUSTER_SCHEDULING_POLICY_SPREAD
        add("CLUSTER_SCHEDULING_POLICY_PREFERENCE").clusterSchedulingPolicyPreference = policy
    if geometry.cooperative:
        add("COOPERATIVE").cooperative = 1
    if geometry.dependent and dependent:
        add("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
    return attributes
