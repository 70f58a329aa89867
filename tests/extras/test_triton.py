import textwrap
from importlib.metadata import version

import pytest
from packaging.version import Version

import kbundle
from kbundle.bundle.reader import Bundle
from kbundle.model.targets import Target
from tests.double import A100, H100, Gpu
from tests.extras import languages
from tests.extras.languages import function, machine_code, on_double, shape
from tests.project import RECIPES, Project

worker = languages.worker

IMPORTS = "import triton\nimport triton.language as tl\n"
COPY = """
@triton.jit
def kernel(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i, i < n), i < n)
"""
TABLE = {
    "language": '"triton"',
    "source": '"k.py"',
    "entry": '"kernel"',
    "signature": '{ x = "*fp32", y = "*fp32", n = "i32" }',
    "tune": "{ BLOCK = [64] }",
    "grid": '["cdiv(n, BLOCK)"]',
}


def write(project, code=COPY, targets='["sm_80"]', **keys):
    table = "".join(f"{k} = {v}\n" for k, v in {**TABLE, **keys}.items() if v is not None)
    recipe = f"targets = {targets}\n[kernels.k]\n{table}"
    return project.write({"kbundle.toml": recipe, "k.py": IMPORTS + textwrap.dedent(code)})


def autotuned(configs, extra=""):
    return f"@triton.autotune([{configs}], key=['n']{extra})" + COPY


MORE = """
@triton.jit
def scalars(out, a: tl.int8, b: tl.uint16, c, d: tl.float16, e: tl.bfloat16, f, g: tl.float64, h):
    if h:
        tl.store(out, a + b + c + d.to(tl.float32) + e.to(tl.float32) + f + g)

@triton.jit
def tiles(x, y, rows, cols, BLOCK: tl.constexpr):
    source = tl.make_tensor_descriptor(x, [rows, cols], [cols, 1], [BLOCK, BLOCK])
    target = tl.make_tensor_descriptor(y, [rows, cols], [cols, 1], [BLOCK, BLOCK])
    at = [tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK]
    target.store(at, source.load(at))
"""
COMPARED = """
targets = ["{target}"]
[kernels.matmul]
language = "triton"
source = "kernels.py"
entry = "matmul.fn"
signature = {{ a = "*fp16:16", b = "*fp16:16", c = "*fp16:16", m = "i32", n = "i32:16", k = "i32:16" }}
params = {{ ACTIVATION = "silu", BLOCK_M = 128, BLOCK_N = 128, BLOCK_K = 64, num_warps = 8, num_ctas = {ctas} }}
grid = ["cdiv(m, BLOCK_M)", "cdiv(n, BLOCK_N)"]
[kernels.scalars]
language = "triton"
source = "more.py"
entry = "scalars"
signature = {{ out = "*fp32:16", c = "i64", f = "fp32", h = "bool" }}
grid = [1]
cooperative = true
[kernels.tiles]
language = "triton"
source = "more.py"
entry = "tiles"
signature = {{ x = "*fp16:16", y = "*fp16:16", rows = "i32", cols = "i32:16" }}
params = {{ BLOCK = 32 }}
grid = ["cdiv(rows, BLOCK)", "cdiv(cols, BLOCK)"]
"""  # noqa: E501
BOTH_LAUNCHERS = """
import triton
import triton.language as tl
from triton.backends.nvidia.driver import CudaDriver
from cuda.bindings import driver as cu
import kernels, more

class Tensor:
    def __init__(self, array, dtype):
        self.array, self.dtype = array, dtype
    def data_ptr(self):
        return self.array.__cuda_array_interface__["data"][0]

a, b, c = (kbundle.empty(s, "float16") for s in [(300, 256), (256, 512), (300, 512)])
out = kbundle.empty((1,), "float32")
driver = CudaDriver()
# Older releases ask torch for these, and this torch has no CUDA.
driver.get_current_device = lambda: 0
driver.get_current_stream = lambda device: 0
driver.get_device_capability = lambda device: divmod({sm}, 10)
triton.runtime.driver.set_active(driver)
held = []
def allocate(size, alignment, stream):
    held.append(Tensor(kbundle.empty((size,), "uint8"), tl.uint8))
    return held[-1]
triton.set_allocator(allocate)

A, B, C = (Tensor(array, tl.float16) for array in (a, b, c))
numbers = 3, 65535, -(1 << 40) - 1, 1.5, -2.25, 0.1, 0.1, True
kernels.matmul.fn[3, 4](A, B, C, 300, 512, 256, "silu", 128, 128, 64, num_warps=8, num_ctas={ctas})
more.scalars[1,](Tensor(out, tl.float32), *numbers, launch_cooperative_grid=True)
more.tiles[10, 8](A, C, 300, 256, 32)

library = kbundle.load("kbundle-out/kernels.all.kbundle")
library["matmul"](a, b, c, 300, 512, 256)
library["scalars"](out, *numbers)
library["tiles"](a, c, 300, 256)
cu.cuCtxSynchronize()
scratch = [l.integer(-2) and cu.cuMemGetAddressRange(l.integer(-2))[2] for l in double.launches]
result = double.launches, scratch, double.violations
"""


@pytest.mark.parametrize(("gpu", "ctas"), [(A100, 1), (H100, 2)], ids=["a100", "h100-cluster"])
def test_launches_equal_those_of_tritons_own_launcher(project, worker, gpu, ctas):
    project.write({p.name: p.read_bytes() for p in (RECIPES / "triton").glob("*.py")})
    recipe = COMPARED.format(target=f"sm_{gpu.capability}", ctas=ctas)
    worker.bundle(project.write({"kbundle.toml": recipe, "more.py": IMPORTS + MORE}))

    script = BOTH_LAUNCHERS.format(sm=gpu.capability, ctas=ctas)
    launches, scratch, violations = on_double(project, script, gpu)

    assert [launch.function for launch in launches] == ["matmul", "scalars", "tiles"] * 2
    for theirs, ours in zip(launches[:3], launches[3:], strict=True):
        assert shape(ours) == shape(theirs)
        # Before 3.9, Triton's own code for a cluster varies from run to run.
        if ctas == 1 or Version(version("triton")) >= Version("3.9"):
            assert machine_code(ours) == machine_code(theirs)
        # Each launcher allocates scratch of its own, so that address is compared by its size.
        del ours.arguments[-2], theirs.arguments[-2]
        assert ours.arguments == theirs.arguments
    assert scratch[3:] == scratch[:3]
    assert (scratch[-1] > 0) == (gpu is H100)
    assert launches[3].shared > 48 * 1024
    assert launches[3].grid == (3 * ctas, 4, 1)
    assert not violations


def test_assumed_alignment_and_divisibility_are_enforced_on_every_launch(project, worker, double):
    double.reset([A100])
    write(project, signature='{ x = "*fp32:16", y = "*fp32", n = "i32:8" }')
    kernel = kbundle.load(worker.bundle(project))["k"]
    x = kbundle.empty((64,), "float32").__cuda_array_interface__["data"][0]
    kernel(x, x + 4, 8)

    with pytest.raises(kbundle.Error, match="'x' is not aligned to 16 bytes"):
        kernel(x + 4, x, 8)
    with pytest.raises(kbundle.Error, match=r"'n' is 12, .* a multiple of 8"):
        kernel(x, x, 12)
    with pytest.raises(kbundle.Error, match="'y' holds float16"):
        kernel(x, kbundle.empty((8,), "float16"), 8)
    assert len(double.launches) == 1


def test_autotune_supplies_its_configs_and_its_key(project, worker):
    configs = "triton.Config({'BLOCK': 64}, 2), triton.Config({'BLOCK': 128}, 8, maxnreg=64)"
    write(project, autotuned(f"{configs}, {configs}"), tune=None)

    bundle = Bundle(worker.bundle(project))

    rules = bundle.family("k").rules
    assert rules.args == ("x", "y", "n")
    assert [key.text for key in rules.tune_by] == ["n"]
    common = {"num_ctas": 1, "num_stages": 3}
    assert [rules.space.values(ordinal) for ordinal in range(rules.space.size)] == [
        {"BLOCK": 64, "num_warps": 2, "maxnreg": "<None>", **common},
        {"BLOCK": 128, "num_warps": 8, "maxnreg": 64, **common},
    ]
    blocks = [bundle.variant("k", Target(80), ordinal).function.block for ordinal in (0, 1)]
    assert blocks == [(64, 1, 1), (256, 1, 1)]


def test_the_recipes_tune_and_tune_by_win_over_autotune(project, worker):
    write(project, autotuned("triton.Config({'BLOCK': 512})"), tune_by='["pow2(n)"]')
    rules = Bundle(worker.bundle(project)).family("k").rules
    assert rules.tune.choices == {"BLOCK": (64,)}
    assert [key.text for key in rules.tune_by] == ["pow2(n)"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"tune": None, "params": "{ BLOCK = 64 }"}, "@triton.autotune sets this too"),
        ({"tune": "{ num_warps = 2 }", "grid": '"n // BLOCK"'}, "must list BLOCK too"),
    ],
)
def test_a_recipe_that_half_replaces_the_configs_is_told_so(project, worker, keys, words):
    write(project, autotuned("triton.Config({'BLOCK': 512})"), **keys)
    with pytest.raises(kbundle.RecipeError, match=words):
        worker.build(project)


def test_args_may_rename_the_functions_arguments(project, worker):
    write(
        project,
        autotuned("triton.Config({'BLOCK': 64})"),
        tune=None,
        args='["source", "y", "count"]',
        signature='{ source = "*fp16", y = "*fp16", n = "i64" }',
        grid='["count"]',
    )
    bundle = worker.bundle(project)
    assert [key.text for key in Bundle(bundle).family("k").rules.tune_by] == ["count"]
    assert [p.type for p in function(bundle, "k").parameters[:3]] == ["*fp16", "*fp16", "i64"]


def test_constants_may_be_dtypes_none_defaults_and_plain_arguments(project, worker):
    code = """
        @triton.jit
        def kernel(x, bias, stride, T: tl.constexpr, OUT: tl.constexpr, N: tl.constexpr = 32):
            tl.static_assert(bias is None and stride == 1 and T == "fp16" and N == 32)
            tl.static_assert(OUT == tl.bfloat16)
            tl.store(x, 1.0)
    """
    params = '{ bias = "<None>", stride = 1, T = "fp16", OUT = "tl.bfloat16" }'
    write(project, code, signature='{ x = "*{T}" }', params=params, tune=None, grid=None)
    kinds = [p.kind for p in function(worker.bundle(project), "k").parameters]
    assert kinds == ["pointer", "scratch", "scratch"]


def test_two_functions_alike_in_all_but_name_each_get_their_own_code(project, worker):
    write(project, COPY + COPY.replace("kernel", "other").replace("y + i,", "y + i, 2 *"))
    table = (project / "kbundle.toml").read_text().partition("[kernels.k]")[2]
    with (project / "kbundle.toml").open("a") as recipe:
        recipe.write("[kernels.other]" + table.replace('"kernel"', '"other"'))
    bundle = worker.bundle(project)
    assert function(bundle, "k").code != function(bundle, "other").code


@pytest.mark.parametrize(
    ("body", "unwritten"),
    [
        ("tl.store(y + i, tl.load(x + i))", "x"),
        ("tl.store(x + i, tl.load(x + i) + tl.load(y + i))", "y"),
        ("tl.atomic_add(x + i, tl.load(y + i))", "y"),
        ("tl.store(tl.where(i < n, x + i, y + i), 1.0)", ""),
        ("tl.store((x.to(tl.int64) + 4).to(x.dtype), tl.load(y))", "y"),
        ("p = x\nif n > 3:\n  tl.debug_barrier()\n  p = y\ntl.store(p, 1.0)", ""),
        ("p = x\nfor _ in range(n):\n  tl.store(p, 1.0)\n  p = y", ""),
        ("t = 0.0\nfor _ in range(n):\n  t += tl.load(x)\n  x += n\ntl.store(y, t)", "x"),
        ("poke(y, tl.load(x))", "x"),
        ("tl.inline_asm_elementwise('st.b32 [$1], $0;', '=r,l', [x], tl.int32, False, 1)", "y"),
    ],
)
def test_only_pointers_that_are_never_written_are_const(project, worker, body, unwritten):
    code = (
        "@triton.jit(noinline=True)\ndef poke(p, v):\n    tl.store(p, v)\n"
        "@triton.jit\ndef kernel(x, y, n, BLOCK: tl.constexpr):\n"
        f"    i = tl.arange(0, BLOCK)\n{textwrap.indent(body, '    ')}\n"
    )
    x, y, *_ = function(worker.bundle(write(project, code)), "k").parameters
    assert "x" * x.const + "y" * y.const == unwritten


def test_code_for_one_capability_is_offered_to_no_other(project, worker, double):
    bundle = worker.bundle(write(project, targets='["sm_80", "sm_90", "sm_100", "sm_120f"]'))
    targets = Bundle(bundle).family("k").rules.targets
    assert list(map(str, targets)) == ["sm_80", "sm_90a", "sm_100a", "sm_120a", "sm_121a"]

    for sm in (89, 90, 100, 120, 121):
        with kbundle.dry_run(f"sm_{sm}"):
            assert kbundle.load(bundle)["k"].resolve(0, 0, 1).params == {"BLOCK": 64}
    double.reset([Gpu("NVIDIA B300", 103, 148, 227 * 1024)])
    with pytest.raises(kbundle.Error, match=r"sm_100a runs on capability 10\.0 only"):
        kbundle.load(bundle)["k"](0, 0, 1)


def test_a_target_on_the_command_line_is_narrowed_too(project, worker):
    bundle = worker.build(write(project), targets=[Target(100)]).bundle
    assert Bundle(bundle).family("k").rules.targets == (Target(100, "a"),)


def test_a_source_that_asks_for_the_gpu_is_told_the_target(project, worker):
    code = """
        from triton.language import target_info
        ARCH = tl.constexpr(triton.runtime.driver.active.get_current_target().arch)

        @triton.jit
        def kernel(x, y, n, BLOCK: tl.constexpr):
            tl.static_assert(target_info.cuda_capability_geq(9) == (ARCH == 90))
            tl.static_assert(ARCH == 90, "too old")
    """
    report = worker.build(write(project, code, targets='["sm_80", "sm_90"]'))
    assert [(str(r.target), "too old" in r.message) for r in report.failed] == [("sm_80", True)]


def test_a_candidate_that_does_not_compile_is_rejected_and_the_rest_are_built(project, worker):
    report = worker.build(write(project, tune="{ BLOCK = [48, 64] }"))
    (rejection,) = report.failed
    assert rejection.params == {"BLOCK": 48}
    assert rejection.message.startswith("k.py:6: ")
    assert "power of 2" in rejection.message
    assert report.bundle.exists()


HEURISTIC = "@triton.heuristics({'BLOCK': lambda args: 64})" + COPY
PRUNED = autotuned("triton.Config({'BLOCK': 64})", ", prune_configs_by={'early_config_prune': max}")
ASSEMBLY = "tl.inline_asm_elementwise('nonsense;', '=r', [], tl.int32, False, 1)"


@pytest.mark.parametrize(
    ("code", "keys", "words"),
    [
        (COPY, {"entry": '"kernle"'}, "k.py has no 'kernle'. Did you mean 'kernel'?"),
        (COPY, {"entry": '"tl"'}, "tl is not a @triton.jit function"),
        (COPY, {"entry": '"*"'}, "entry: patterns are for CUDA C++"),
        (COPY, {"tune": None}, "kernel needs a value for BLOCK"),
        (COPY, {"params": "{ num_wraps = 4 }"}, "Did you mean 'num_warps'?"),
        (COPY, {"params": "{ num_warps = 3 }"}, "num_warps must be a power of 2"),
        (COPY, {"params": "{ num_ctas = 2 }"}, "num_ctas > 1 requires"),
        (COPY, {"params": "{ launch_pdl = true }"}, "Set dependent_launch = true instead"),
        (COPY, {"tune": '{ BLOCK = "tl.flaot" }'}, "tl.flaot is not a dtype"),
        (COPY, {"args": '["y", "x", "n"]'}, "kernel takes (x, y, n)"),
        (COPY, {"block": "[128]"}, "block: the triton compiler sets this"),
        (COPY, {"signature": '{ x = "*fp32", y = "*fp32" }'}, "n has no type"),
        (COPY, {"signature": '{ z = "*fp32" }'}, "signature.z: a call passes no such argument"),
        (COPY, {"signature": '{ x = "*fp33" }'}, "'*fp33' is not a type"),
        (COPY, {"signature": '{ x = "*fp32:12" }'}, "12 is not a power of two"),
        (COPY, {"signature": '{ x = "fp32:16" }'}, "only pointers and integers take :16"),
        (COPY, {"signature": '{ x = "tensordesc<fp16[8,8]>" }'}, "host tensor descriptors"),
        (HEURISTIC, {"tune": None}, "@triton.heuristics sets BLOCK"),
        (PRUNED, {"tune": None}, "`prune_configs_by` runs early_config_prune"),
        (autotuned("triton.Config({}, pre_hook=print)"), {}, "`pre_hook`"),
        (autotuned("triton.Config({}, ir_override='a.ptx')"), {}, 'entry = "kernel.fn"'),
        (autotuned("triton.Config({'BLOCK': (1, 2)})"), {}, "sets BLOCK to a tuple"),
        (autotuned("triton.Config({'waves_per_eu': 1})"), {}, "sets waves_per_eu"),
        (COPY + f"    {ASSEMBLY}\n", {}, "nonsense"),
        ("def broken(:", {}, "k.py:3: invalid syntax"),
        ("import not_installed", {}, "k.py:3: ModuleNotFoundError"),
        ("raise SystemExit('no GPU')", {}, "k.py:3: SystemExit: no GPU"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) and "\n" not in value else "",
)
def test_what_cannot_be_built_is_refused_by_name(project, worker, code, keys, words):
    assert words in worker.complaint(write(project, code, **keys))


@pytest.mark.parametrize(
    ("code", "keys"),
    [
        (HEURISTIC, {"tune": None, "params": "{ BLOCK = [64] }", "infer": "{ BLOCK = 64 }"}),
        (PRUNED, {"tune": None, "where": "[]"}),
        (autotuned("triton.Config({}, pre_hook=print)"), {"entry": '"kernel.fn"'}),
    ],
    ids=["heuristics", "prune_configs_by", "pre_hook"],
)
def test_the_fix_that_a_refusal_names_works(project, worker, code, keys):
    assert function(worker.bundle(write(project, code, **keys)), "k").symbol == "kernel"


def test_the_report_names_autotuner_hooks_that_tuning_does_without(project, worker):
    write(project, autotuned("triton.Config({'BLOCK': 64})", ", post_hook=print"), tune=None)
    (note,) = worker.build(project).notes
    assert "without its autotuner's post_hook" in note


def test_tritons_environment_variables_do_not_reach_the_code(tmp_path, worker, monkeypatch):
    codes = []
    for name in ("plain", "hostile"):
        monkeypatch.setenv("KBUNDLE_CACHE", str(tmp_path / f"{name}-cache"))
        project = write(Project(tmp_path / name))
        if name == "hostile":
            monkeypatch.setenv("TRITON_INTERPRET", "1")
            monkeypatch.setenv("DISABLE_PTXAS_OPT", "1")
            monkeypatch.setenv("TRITON_HOME", str(tmp_path / "home"))
            project.run("build")
        codes.append(function(worker.bundle(project), "k").code)
    assert codes[0] == codes[1]
    assert not (tmp_path / "home").exists()


def test_alignment_as_a_parameter_serves_aligned_and_unaligned_calls(project, worker):
    write(
        project,
        signature='{ x = "*fp32:{ALIGN}", y = "*fp32", n = "i32" }',
        params="{ ALIGN = [16, 4] }",
        infer='{ ALIGN = "16 if aligned(x, 16) else 4" }',
    )
    kernel = kbundle.load(worker.bundle(project))["k"]
    with kbundle.dry_run("sm_80"):
        assert [kernel.resolve(x, 256, 1).params["ALIGN"] for x in (256, 260)] == [16, 4]
