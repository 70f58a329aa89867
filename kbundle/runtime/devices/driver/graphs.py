"""Builds and launches the CUDA graphs behind `kbundle.graph`."""

from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from kbundle.runtime.devices.device import Node
from kbundle.runtime.devices.driver.context import Context
from kbundle.runtime.devices.driver.descriptors import attributes_of, node_id, node_params


class Chain:
    """An instantiated graph whose kernel nodes run one after another."""

    def __init__(self, context: Context, nodes: Sequence[Node]) -> None:
        self._context, self._nodes = context, nodes
        graph = context.do(cu.cuGraphCreate, 0)
        self._owners = [context.owner(cu.cuGraphDestroy, graph)]
        self._handles: list[Any] = []
        for node in nodes:
            after = self._handles[-1:]
            handle = context.do(
                cu.cuGraphAddKernelNode, graph, after, len(after), node_params(node)
            )
            for attribute in attributes_of(node.geometry, dependent=False):
                value = cu.CUkernelNodeAttrValue(attribute.value.getPtr())
                context.do(cu.cuGraphKernelNodeSetAttribute, handle, node_id(attribute), value)
            self._handles.append(handle)
        self._executable = context.do(cu.cuGraphInstantiate, graph, 0)
        self._owners.append(context.owner(cu.cuGraphExecDestroy, self._executable))

    def update(self, index: int) -> None:
        handle, params = self._handles[index], node_params(self._nodes[index])
        self._context.do(cu.cuGraphExecKernelNodeSetParams, self._executable, handle, params)

    def launch(self, stream: int) -> None:
        self._context.do(cu.cuGraphLaunch, self._executable, stream)
