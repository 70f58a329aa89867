"""torch's own streams, graphs and compiler. Its CUDA runtime does not start on the double."""

import pytest
import torch

import kbundle
from kbundle.runtime.devices import driver
from tests.runtime.probes import RECIPE, built_for

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return kbundle.load(built_for(driver.gpu().profile.sm, RECIPE, tmp_path_factory.mktemp("app")))


def test_a_launch_follows_torchs_work_on_its_current_stream(kernels):
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(1024, device="cuda")
        torch.cuda._sleep(100_000_000)
        x += 2
        kernels["scale"](x, 3.0, 1024)
        assert (x + 1).unique().tolist() == [7]


def test_an_operation_and_its_workspace_go_into_a_torch_graph(kernels):
    @kernels["scale"].operation
    def through_workspace(scale, x, factor, n):
        kernels["copy"](x, workspace := kbundle.empty(n))
        scale(workspace, factor, n, stream=torch.cuda.current_stream())
        kernels["copy"](workspace, x)

    x = torch.ones(1, device="cuda")
    through_workspace(x, 2.0, 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        through_workspace(x, 3.0, 1)
    kernels.clear()
    graph.replay()
    graph.replay()
    assert x.item() == 18


def test_a_custom_op_runs_in_a_compiled_function(kernels):
    scale = kernels["scale"].specialize(T="float").torch_op()

    @torch.compile(fullgraph=True)
    def layer(x):
        scale(y := x + 1, 2.0, 64)
        return y - 1

    assert layer(torch.ones(64, device="cuda")).unique().tolist() == [3]
