import textwrap

import pytest

import kbundle
from kbundle.bundle.reader import Bundle
from kbundle.model.targets import Target
from tests.double import A100, B200, H100
from tests.extras import languages
from tests.extras.languages import function, machine_code, on_double, shape

worker = languages.worker

IMPORTS = "from typing import Annotated\nimport cuda.tile as ct\n"
COPY = """
@ct.kernel
def kernel(x, y, TILE: ct.Constant[int]):
    at = (ct.bid(0), 0)
    ct.store(y, at, ct.load(x, at, (TILE, TILE)))
"""
TABLE = {
    "language": '"cutile"',
    "source": '"k.py"',
    "entry": '"kernel"',
    "signature": '{ x = "fp32[:, :]", y = "fp32[:, :]" }',
    "tune": "{ TILE = [16] }",
    "grid": '["cdiv(x.shape[0], TILE)"]',
}


def write(project, code=COPY, targets='["sm_90"]', **keys):
    table = "".join(f"{k} = {v}\n" for k, v in {**TABLE, **keys}.items() if v is not None)
    recipe = f"targets = {targets}\n[kernels.k]\n{table}"
    return project.write({"kbundle.toml": recipe, "k.py": IMPORTS + textwrap.dedent(code)})


class View:
    """Another library's array, over a kbundle array's memory."""

    def __init__(self, base, shape, strides=None, offset=0):
        self.base, interface = base, base.__cuda_array_interface__
        data = interface["data"][0] + offset, False
        self.__cuda_array_interface__ = dict(interface, shape=shape, strides=strides, data=data)


COMPARED = """
@ct.kernel
def matmul(a, b, c, scale, T: ct.Constant[int]):
    total = ct.zeros((T, T), ct.float32)
    for k in range(ct.num_tiles(a, 1, (T, T))):
        total = ct.mma(ct.load(a, (ct.bid(0), k), (T, T)), ct.load(b, (k, ct.bid(1)), (T, T)), total)
    ct.store(c, (ct.bid(0), ct.bid(1)), (total * scale).astype(c.dtype))

@ct.kernel
def fill(wide: ct.IndexedWithInt64, small, big: ct.ScalarInt64, flag):
    ct.store(wide, (0,), ct.full((4,), big if flag else small + big, ct.int64))
"""  # noqa: E501
RECIPE = """
targets = ["sm_{sm}"]
[kernels.matmul]
language = "cutile"
source = "k.py"
entry = "matmul"
signature = {{ a = "{array}", b = "{array}", c = "{array}", scale = "fp32" }}
params = {{ T = 64, num_ctas = {ctas} }}
grid = ["cdiv(c.shape[0], T)", "cdiv(c.shape[1], T)"]
[kernels.fill]
language = "cutile"
source = "k.py"
entry = "fill"
signature = {{ wide = "i64[:]:16", small = "i32", flag = "bool" }}
grid = [1]
"""
BOTH_LAUNCHERS = """
import cuda.tile as ct
from cuda.bindings import driver as cu
import k

a, b, c = (kbundle.empty(s, "float16") for s in [(256, 512), (512, 192), (256, 192)])
wide = kbundle.empty((7,), "int64")
hinted = k.matmul.replace_hints(num_ctas={ctas})
ct.launch(0, (4, 3), hinted, (a, b, c, 0.1, 64))
ct.launch(0, (1,), k.fill, (wide, -5, 1 << 40, True))

library = kbundle.load("kbundle-out/kernels.all.kbundle")
library["matmul"](a, b, c, 0.1)
library["fill"](wide, -5, 1 << 40, True)
cu.cuCtxSynchronize()
result = double.launches, double.violations
"""


@pytest.mark.parametrize(
    ("gpu", "ctas"), [(A100, 1), (H100, 2), (B200, 1)], ids=["80", "90", "100"]
)
def test_launches_equal_those_of_cutiles_own_launcher(project, worker, gpu, ctas):
    recipe = RECIPE.format(sm=gpu.capability, ctas=ctas, array="fp16[:16, :16]:16")
    worker.bundle(project.write({"kbundle.toml": recipe, "k.py": IMPORTS + COMPARED}))

    launches, violations = on_double(project, BOTH_LAUNCHERS.format(ctas=ctas), gpu)

    assert [len(launch.arguments) for launch in launches] == [16, 6, 16, 6]
    for theirs, ours in zip(launches[:2], launches[2:], strict=True):
        assert shape(ours) == shape(theirs)
        assert ours.arguments == theirs.arguments
        assert machine_code(ours) == machine_code(theirs)
    assert not violations


def test_each_call_passes_its_own_shape(project, worker, double):
    kernel = kbundle.load(worker.bundle(write(project)))["k"]
    x = kbundle.empty((16, 16), "float32")
    for cols in (8, 12):
        kernel(x, kbundle.empty((16, cols), "float32"))
    passed = [[launch.integer(index) for index in range(6, 10)] for launch in double.launches]
    assert passed == [[16, 8, 8, 1], [16, 12, 12, 1]]


def test_whatever_the_code_assumes_of_an_array_is_enforced(project, worker, double):
    write(project, signature='{ x = "fp32[:, :]", y = "fp32[:, :4]:16" }')
    kernel = kbundle.load(worker.bundle(project))["k"]
    x = kbundle.empty((16, 16), "float32")
    kernel(x, View(x, (8, 8)))

    for y, words in [
        (View(x, (8, 8), offset=4), "is not aligned to 16 bytes"),
        (View(x, (8, 6)), "has shape 6 on axis 1"),
        (View(x, (8, 8), (4, 32)), "is a strided view"),
        (View(x, (4, 4, 4)), "has 3 dimensions, but the kernel takes 2"),
        (x.__cuda_array_interface__["data"][0], "must be an array"),
    ]:
        with pytest.raises(kbundle.Error, match=f"'y' {words}"):
            kernel(x, y)
    assert len(double.launches) == 1


def test_a_strided_array_gets_code_that_follows_its_strides(project, worker, double):
    contiguous = function(worker.bundle(write(project)), "k", "sm_90a")
    bundle = worker.bundle(write(project, strided='["x"]'))
    x = kbundle.empty((16, 16), "float32")

    kbundle.load(bundle)["k"](View(x, (16, 16), (4, 64)), x)

    assert [double.launches[0].integer(index) for index in (3, 4)] == [1, 16]
    assert function(bundle, "k", "sm_90a").code != contiguous.code


def test_tile_sizes_and_hints_each_change_the_code(project, worker):
    bundle = Bundle(worker.bundle(write(project, tune="{ TILE = [16, 32], opt_level = [3, 0] }")))
    codes = {bundle.variant("k", Target(90, "a"), ordinal).function.code for ordinal in range(4)}
    assert len(codes) == 4


def test_a_hint_in_the_recipe_leaves_the_decorators_other_hints_alone(project, worker):
    decorated = COPY.replace("@ct.kernel", "@ct.kernel(opt_level=ct.ByTarget(sm_90=0))")
    write(project, decorated, params="{ occupancy = 2 }")
    kept = function(worker.bundle(project), "k", "sm_90a").code
    write(project, params="{ occupancy = 2, opt_level = 0 }")
    assert function(worker.bundle(project), "k", "sm_90a").code == kept


def test_code_is_named_for_the_one_capability_that_runs_it(project, worker):
    bundle = worker.bundle(write(project, targets='["sm_89", "sm_100f"]'))
    targets = Bundle(bundle).family("k").rules.targets
    assert list(map(str, targets)) == ["sm_89", "sm_100a", "sm_103a"]


@pytest.mark.parametrize(
    ("line", "unwritten"),
    [
        ("ct.store(y, at, ct.load(x, at, (TILE, TILE)).astype(x.dtype))", [True, False]),
        ("z = x; ct.store(z, at, ct.load(y, at, (TILE, TILE)))", [False, True]),
        ("load(x, at, ct.load(y, at, (TILE, TILE)))", [False, True]),
    ],
)
def test_only_arrays_that_are_never_written_are_const(project, worker, line, unwritten):
    code = "load = ct.store\n" + COPY.rpartition("ct.store")[0] + line
    parameters = function(worker.bundle(write(project, code)), "k", "sm_90a").parameters
    assert [p.const for p in parameters if p.kind == "pointer"] == unwritten


STATIC = "x: Annotated[ct.Array, ct.ArrayAnnotation(static_shape_dims=(0,))]"


@pytest.mark.parametrize(
    ("code", "keys", "words"),
    [
        (COPY, {"entry": '"ct"'}, "ct is not a @cuda.tile.kernel function"),
        (COPY, {"tune": None}, "kernel needs a value for TILE"),
        (COPY, {"tune": "{ TILE = 12 }"}, '"k.py", line 7'),
        (COPY, {"params": "{ ocupancy = 2 }"}, "Did you mean 'occupancy'?"),
        (COPY, {"params": "{ occupancy = 99 }"}, "occupancy should be"),
        (COPY, {"cluster": "[2]"}, "cluster: the cutile compiler sets this"),
        (COPY, {"targets": '["sm_75"]'}, "cannot compile for sm_75"),
        (COPY, {"signature": '{ x = "fp32[:, :]" }'}, "y has no type"),
        (COPY, {"signature": '{ x = "*fp32" }'}, "'*fp32' is not a type"),
        (COPY, {"signature": '{ x = "fp32[4, 4]" }'}, "is not a type"),
        (COPY, {"signature": '{ x = "fp32[:3]" }'}, "3 is not a power of two"),
        (COPY.replace("(x, y", f"({STATIC}, y"), {}, "`static_shape_dims`"),
        (COPY.replace("(x, y", "(x: tuple[int, int], y"), {}, "x as a tuple or list"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) and "\n" not in value else "",
)
def test_what_cannot_be_built_is_refused_by_name(project, worker, code, keys, words):
    assert words in worker.complaint(write(project, code, **keys))
