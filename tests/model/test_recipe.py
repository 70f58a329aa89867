import json
import re
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kbundle.compiler.planning import BuildPlan
from kbundle.compiler.recipes import read_recipe
from kbundle.model.errors import RecipeError
from kbundle.model.targets import Target
from tests import sample

RECIPE = textwrap.dedent(sample.RECIPE)


def _card(memory):
    return f'{{ name = "Lab", capability = 9.0, sm_count = 7, memory = {memory} }}'


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "kbundle.toml").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_recipe(tmp_path).complete({})

    return read


@pytest.mark.parametrize(
    "saved",
    [
        RECIPE.encode("utf-8-sig"),
        RECIPE.encode("utf-16"),
        RECIPE.replace("\n", "\r\n"),
        RECIPE.replace('["sm_90"]', '"SM_90"'),
        RECIPE.replace('["sm_90"]', "[90]"),
        RECIPE.replace('["sm_90"]', "9.0"),
        RECIPE.replace('["sm_90"]', '["9.0", "sm90"]'),
        RECIPE.replace('["include"]', r"'.\include\'"),
        RECIPE.replace('"kernels.cu"', r"'.\kernels.cu'"),
        RECIPE.replace('["n <= THREADS * 100"]', '"n<=THREADS*100"'),
        RECIPE.replace('["python", "workload.py"]', '"python workload.py"'),
        RECIPE.replace("block = 32", 'block = ["32"]'),
    ],
)
def test_a_recipe_means_the_same_however_it_was_saved(read, saved):
    assert read(saved) == read(RECIPE)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("targets =", "target =", "target: unknown key. Did you mean 'targets'?"),
        ("tune_by", "tuneby", "kernels.scale.tuneby: unknown key. Did you mean 'tune_by'?"),
        ("run =", "runs =", "workloads.main.runs: unknown key. Did you mean 'run'?"),
        ("cdiv(n,", "cdiv(nn,", "kernels.scale.grid[0]: unknown name 'nn'. Did you mean 'n'?"),
        ("{THREADS}>", "{THREAD}>", "entry: unknown parameter 'THREAD'. Did you mean 'THREADS'?"),
        ('"sm_90"', '"hopper"', "targets[0]: 'hopper' is not a target"),
        ('targets = ["sm_90"]', "", "kernels.scale: no targets"),
        ('entry = "fill"', "", "kernels.fill.entry: this key is required"),
        ("[128, 256]", "[]", "tune.THREADS: the list is empty"),
        ("[128, 256]", "[128, 128]", "tune.THREADS[1]: 128 is listed twice"),
        ("[128, 256]", "[[128]]", "tune.THREADS[0]: expected a number"),
        ('"float", "int"', r'"float\n#error"', "holds a control character"),
        ('["x", "n"]', '["x", "n", "T"]', "'T' is declared twice"),
        ('"pow2(n)"', '"THREADS"', "tune_by: `THREADS` reads THREADS"),
        ("grid = 1", "grid = [1, 1, 1, 1]", "only three dimensions"),
        ("grid = 1", 'keep = "value > 1"', "`keep` can read only parameters"),
        ("grid = 1", 'strided = "y"', "strided: 'y' is not in `args`"),
        ('name = "demo"', 'name = "../demo"', "becomes part of a file name"),
        ('name = "demo"', 'devices = ["h10"]', "unknown device 'h10'. The built-in cards are t4"),
        ('name = "demo"', 'name = "\u0301a"', "becomes part of a file name"),
        ('name = "demo"', "miss_logs = [1]", "miss_logs[0]: expected a string"),
        ('name = "demo"', f"devices = [{_card('80')}]", "memory: 80 bytes is not between 1 GiB"),
        ('name = "demo"', f"devices = [{_card('1e20')}]", "memory: 1e+20 is not a size"),
        (
            'name = "demo"',
            f"devices = [{_card(8 << 30)}, {_card(9 << 30)}]",
            "devices[1]: two devices are called lab",
        ),
        ('["python", "workload.py"]', '"python \'a"', "run: No closing quotation. Quote it"),
        ('name = "demo"', 'devices = ["t4"]', "no target runs on t4. Add sm_75"),
        ('name = "demo"', 'max_size = "big"', "max_size: 'big' is not a size"),
        ('name = "demo"', "name = demo", "not valid TOML"),
        ('"kernels.cu"', r'"src\kernels.cu"', "Write paths with / or in 'single quotes'"),
        ('"kernels.cu"', r'"src\norm.cu"', "use 'single quotes' or forward slashes"),
    ],
)
def test_a_mistake_is_named_with_its_place(read, old, new, complaint):
    with pytest.raises(RecipeError, match=r"kbundle\.toml: .*" + re.escape(complaint)):
        read(RECIPE.replace(old, new))


def test_each_target_gets_a_device_unless_a_listed_one_chooses_it(read):
    top = 'targets = [80, 86, "90a", "100a", "100f"]\ndevices = ["L4"]'
    recipe = read(RECIPE.replace('targets = ["sm_90"]', top))
    assert [device.id for device in recipe.devices] == ["l4", "a100", "h100", "b200", "sm_103"]


def test_a_recipe_can_describe_a_device(read):
    device = (
        'devices = [{ name = "Lab card", capability = 9.0, sm_count = 7, max_shared = "64 KiB" }]'
    )
    (profile,) = read(RECIPE.replace('name = "demo"', device)).devices
    assert (profile.id, profile.sm, profile.sm_count, profile.max_shared) == (
        "lab-card",
        90,
        7,
        65536,
    )


def test_a_kernel_adds_to_the_default_folders_and_macros_and_replaces_the_options(read):
    shared = 'include = "a"\ndefines = { A = 1, B = true }\noptions = "--use_fast_math"'
    own = 'grid = 1\ninclude = "b"\ndefines = { A = 2 }\noptions = []'
    recipe = read(RECIPE.replace('include = ["include"]', shared).replace("grid = 1", own))
    fill, scale = recipe.kernels["fill"].program, recipe.kernels["scale"].program
    assert (fill.include, fill.defines, fill.options) == (("b", "a"), (("A", "2"), ("B", "1")), ())
    assert scale.options == ("--use_fast_math",)


def test_a_condition_on_sm_filters_only_what_no_device_of_the_target_allows(read):
    recipe = read(RECIPE.replace("n <= THREADS * 100", "THREADS == 128 or sm >= 86"))
    rules = recipe.kernels["scale"].rules
    assert [len(list(rules.declared(0, Target(sm)))) for sm in (75, 80, 90)] == [1, 2, 2]


def _huge(extra=""):
    values = list(range(100))
    return RECIPE.replace("[128, 256] }", f"{values}, A = {values}, B = {values} }}\n{extra}")


def test_too_many_candidates_are_refused_before_any_is_listed(read):
    with pytest.raises(RecipeError, match="2,000,000 candidates are declared and the limit is"):
        read(_huge())


def test_a_sample_is_seeded_has_the_default_and_differs_by_combination(read):
    def drawn():
        plan = BuildPlan(read(_huge("sample = 20").replace("n <= THREADS * 100", "A > 2")))
        return [p.candidate.params for p in plan.candidates if p.candidate.kernel == "scale"]

    first = drawn()
    floats, ints = (
        [(p["THREADS"], p["A"], p["B"]) for p in first if p["T"] == t] for t in ("float", "int")
    )
    assert first == drawn()
    assert len(floats) == len(ints) == 20
    assert floats[0] == ints[0] == (0, 3, 0)
    assert floats != ints
    assert all(a > 2 for _, a, _ in floats)


_VALUES = st.recursive(
    st.booleans()
    | st.integers(-2, 300)
    | st.floats(0, 99)
    | st.text("xnT9 -=.*{}<\\'", max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["T", "x", "name", "rtol", "9"]), inner, max_size=2)
    ),
    max_leaves=4,
)
_KEYS = {
    "": "name targets devices output max_size",
    "[compile]": "include options defines compiler",
    "[kernels.fill]": "source entry args params infer tune tune_by where grid shared keep sample "
    "strided tolerance language signature cluster cooperative targets",
    "[workloads.main]": "run env timeout readback",
}


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else json.dumps(value)


@settings(derandomize=True, database=None, deadline=None, max_examples=600)
@given(st.sampled_from([(t, key) for t, keys in _KEYS.items() for key in keys.split()]), _VALUES)
def test_any_value_under_any_key_gives_a_recipe_or_an_error_with_a_place(
    shared_folder, where, value
):
    table, key = where
    before, _, rest = RECIPE.partition(table) if table else ("", "", RECIPE)
    own, bracket, after = rest.partition("\n[")
    own = re.sub(rf"\n{key} = .*", "", own)
    path = shared_folder / "fuzzed.toml"
    path.write_text(f"{before}{table}\n{key} = {_toml(value)}{own}{bracket}{after}")
    try:
        outcome = read_recipe(path).path
    except RecipeError as error:
        outcome = error
    assert str(outcome).startswith(str(path))
