"""Declared Triton kernels, called with what no workload had."""

import json

import pytest
import torch
import triton.language as tl

import kbundle
from tests.project import Project

KERNELS = """
    import triton
    import triton.language as tl

    @triton.jit
    def add(x, bias, n, OUT: tl.constexpr = tl.float32):
        value = n if bias is None else tl.load(bias) + n
        tl.store(x + tl.arange(0, 16), value.to(OUT), mask=tl.arange(0, 16) < n)
"""
WORKLOAD = """
    import kbundle, sys
    add = kbundle.load("app.kbundle")["add"]
    for n in map(int, sys.argv[1:]):
        add(kbundle.empty(16), kbundle.empty(1), n)
"""


def project(folder, table, batch=16, source="kernels.py"):
    recipe = f"""
        name = "app"
        devices = ["h100"]
        [workloads.main]
        run = ["python", "workload.py", "{batch}"]
        [kernels.add]
        language = "triton"
        source = "{source}"
        entry = "add"
        grid = [1]
        {table}
    """
    files = {"kbundle.toml": recipe, "kernels.py": KERNELS, "workload.py": WORKLOAD}
    return Project(folder).write(files)


def chosen(kernel, n):
    x = kbundle.empty(16)
    for _ in range(2):
        with kbundle.record() as launched:
            kernel(x, x, n)
        assert launched.hashes == {kernel.resolve(x, x, n).hash}
    return dict(kernel.resolve(x, x, n).params)


def test_generic_serves_batch_15_after_recording_16(tmp_path, double):
    types = 'signature = { x = "*fp32:16", bias = "*fp32", n = "i32:16" }'
    app = project(tmp_path, f"generic = true\n{types}")
    assert app.json("ship")["prune"]["candidates"] == 2
    add = kbundle.load(app / "app.kbundle")["add"]
    assert [chosen(add, n)["n_multiple"] for n in (15, 16, 1, 32, 7)] == [1, 16, 1, 16, 1]


def test_a_call_gets_the_code_that_assumes_the_most_and_its_log_adds_the_exact_one(
    tmp_path, double, monkeypatch
):
    table = """
        signature = { x = "*fp32", bias = "*fp32", n = "i32:{STEP}" }
        params = { STEP = [16, 4, 2, 1] }
        infer = { STEP = "min(n & -n, 16)" }
        keep = ["STEP == 2"]
    """
    app = project(tmp_path, table, batch=4)
    app.json("ship")
    monkeypatch.setenv("KBUNDLE_MISS_LOG", str(log := app / "misses.jsonl"))
    add = kbundle.load(app / "app.kbundle")["add"]
    assert [chosen(add, n)["STEP"] for n in (16, 32, 6, 4, 48)] == [4, 4, 2, 4, 4]
    with pytest.raises(kbundle.KernelMissingError, match="STEP=1"):
        chosen(add, 15)
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert [line["reason"] for line in lines] == ["fewer assumptions", "unrecorded bucket", "miss"]
    monkeypatch.delenv("KBUNDLE_MISS_LOG")
    checked = app.json("check", "--", "python", "workload.py", 16)
    assert "add with STEP=16 runs code for STEP=4" in checked["approximate"][0]["message"]
    assert app.json("prune", "--trace", log)["candidates"] == 4


def test_an_argument_is_a_pointer_in_one_candidate_and_none_in_another(tmp_path, double):
    table = """
        signature = { x = "*fp32", bias = "*{BIAS}:16", n = "i32" }
        params = { BIAS = ["fp32", "<None>"], OUT = ["tl.float32", "tl.bfloat16"] }
        infer = { BIAS = "ctype(bias)" }
    """
    library = kbundle.load(tmp_path / project(tmp_path, table).json("build")["bundle"])
    add, x = library["add"].specialize(OUT=tl.bfloat16), kbundle.empty(16)
    for bias in (x, None, x, None):
        add(x, bias, 5)
    sent = [
        [launch.integer(i) for i in range(len(launch.arguments) - 2)] for launch in double.launches
    ]
    assert sent == [[x.address, x.address, 5], [x.address, 5]] * 2
    fixed = add.specialize(BIAS=None, OUT=torch.float32)
    assert dict(fixed.params) == {"OUT": "tl.float32", "BIAS": "<None>"}
    with pytest.raises(kbundle.ArgumentError, match="'bias' must be None"):
        fixed(x, x, 5)


@pytest.mark.parametrize("installed", [True, False])
def test_source_may_name_a_module(tmp_path, monkeypatch, installed):
    types = 'signature = { x = "*fp32", bias = "*fp32", n = "i32" }'
    app = project(tmp_path / "app", types, source="vendor.ops")
    asks = """
    import torch
    assert torch.cuda.get_device_capability() == (9, 0) and "H100" in torch.cuda.get_device_name()
    assert triton.runtime.driver.active.utils.get_device_properties(0)["max_shared_mem"] == 232448
    """
    site = Project(tmp_path / "site") if installed else app
    site.write({"vendor/__init__.py": "", "vendor/ops.py": KERNELS + asks})
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert app.json("ship")["prune"]["candidates"] == 1
    app.edit("kbundle.toml", "vendor.ops", "vendor.oops")
    assert "No module named 'vendor.oops'" in app.fails("build")


def test_a_kernel_of_an_installed_library_builds(tmp_path):
    recipe = """
        devices = ["a100", "h100"]
        [kernels.norm]
        language = "triton"
        source = "fla.modules.norm.l2norm"
        entry = "l2norm_fwd_kernel_row"
        signature = { x = "*fp16:16", y = "*fp16:16", rstd = "*fp32", eps = "fp32", D = "i32" }
        params = { BD = 1024 }
        tune = { num_warps = 4 }
        grid = ["x.shape[0]"]
    """
    assert Project(tmp_path).write({"kbundle.toml": recipe}).json("build")["candidates"] == 2


def test_an_installed_kernel_is_cached_until_a_constant_of_its_package_changes(
    tmp_path, monkeypatch
):
    types = 'signature = { x = "*fp32", bias = "*fp32", n = "i32" }'
    app = project(tmp_path / "app", types)
    source = KERNELS.replace("value.to(OUT)", "value + N").replace(
        "\n\n", "\n    from vendor.n import N\n"
    )
    constants = "import triton.language as tl\nN = tl.constexpr(1)"
    files = {"vendor/__init__.py": "", "vendor/ops.py": source, "vendor/n.py": constants}
    site = Project(tmp_path / "site").write(files)
    app.write({"kernels.py": "from vendor.ops import add"})
    monkeypatch.syspath_prepend(site.folder)

    def code():
        report = app.json("build")
        return report["compiled"], app.json("inspect", report["bundle"])["candidates"][0]["code"]

    (compiled, first), again = code(), code()
    assert (compiled, again) == (1, (0, first))
    site.edit("vendor/n.py", "(1)", "(22)")
    assert code()[1] != first
