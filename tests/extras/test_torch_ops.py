"""Declared kernels inside custom ops: kbundle's own, and other people's."""

import pytest
import torch

import kbundle
from tests.extras.tensors import tensor_over
from tests.project import Project

FILES = {
    "kbundle.toml": """
        name = "app"
        devices = ["h100"]
        [workloads.main]
        run = ["python", "workload.py"]
        [kernels.scale]
        source = "scale.cu"
        entry = "scale<{T}>"
        args = ["x", "y", "factor", "n"]
        params = { T = ["float", "double", "int"] }
        infer = { T = "ctype(x)" }
        grid = ["cdiv(n, 32)"]
        block = [32]
    """,
    "scale.cu": """
        template <class T> __global__ void scale(const T* x, T* y, T factor, int n) {
            int i = blockIdx.x * 32 + threadIdx.x;
            if (i < n) y[i] = factor * x[i];
        }
    """,
}


@pytest.fixture
def app(tmp_path):
    return Project(tmp_path).write(FILES)


@pytest.fixture
def scale(app):
    return kbundle.load(app / app.json("build")["bundle"])["scale"]


class Model(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x):
        self.op(x + 1, y := torch.empty_like(x), 2.5, x.numel())
        return y * 2


def test_an_op_launches_and_mutates_its_pointers_to_non_const(scale, double, monkeypatch):
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    x, y = (tensor_over(kbundle.empty(64), torch.float32, lambda whole: whole) for _ in "xy")
    scale.torch_op()(x, y, 2.0, n=64)
    assert [(launch.integer(1), launch.grid[0]) for launch in double.launches] == [
        (y.data_ptr(), 2)
    ]
    assert (x._version, y._version) == (0, 1)
    scale.torch_op(mutates=["x", "y"])(x, y, 2.0, 64)
    assert (x._version, y._version) == (1, 2)
    with pytest.raises(kbundle.UsageError, match="'n', which is no pointer"):
        scale.torch_op(mutates=["n"])


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_op_compiles_as_one_graph_and_exports(scale, dynamic):
    model, x = Model(scale.torch_op()), torch.empty(100, device="meta")
    with kbundle.dry_run("h100"):
        shapes = [{0: torch.export.Dim("n")}] if dynamic else None
        with kbundle.record() as traced:
            exported = torch.export.export(model, (x,), dynamic_shapes=shapes)
        assert not traced.hashes
        compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
        for run in (compiled, compiled, exported.run_decompositions().module()):
            with kbundle.record() as launched:
                run(x)
            assert launched.hashes == {scale.resolve(x, x, 2.5, 100).hash}


WORKLOAD = """
    import kbundle, torch
    from torch._subclasses.fake_tensor import FakeTensorMode

    scale = kbundle.load("app.kbundle")["scale"]

    def body(x: torch.Tensor) -> torch.Tensor:
        scale(x, y := torch.empty_like(x), 2, x.numel())
        return y

    wrapped = torch.library.custom_op("mine::wrapped", body, mutates_args=())
    wrapped.register_fake(lambda x: torch.empty_like(x))
    library = torch.library.Library("mine", "FRAGMENT")
    library.define("bare(Tensor x) -> Tensor")
    library.impl("bare", body, "CUDA")
    library.impl("bare", lambda x: torch.empty_like(x), "Meta")

    torch.compile(lambda x: wrapped(x) + 1, fullgraph=True)(torch.empty(8, device="meta"))
    torch.ops.mine.bare(torch.empty(8, dtype=torch.int32, device="meta"))
    with FakeTensorMode():
        wrapped(torch.empty(8, dtype=torch.float64, device="cuda"))
"""


def test_launches_inside_anyones_op_are_recorded_or_ship_says_why_not(app):
    report = app.write({"workload.py": WORKLOAD}).json("ship")
    assert (report["prune"]["candidates"], report["check"]["launches"]) == (3, 3)
    app.edit("workload.py", "x.numel()", "int(x.sum())")
    assert "the custom op mine::wrapped may launch kernels" in app.fails("ship")
