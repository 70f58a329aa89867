"""A CuTe DSL shortcut never serves once something that its trace read has changed."""

import pytest

from tests.extras.dsl.conftest import PROGRAMS, TRACED

TOY = "toy = sys.modules['quack.toy']; "
OF_TOY = "a global or a class of quack.toy differs"
CHANGES = {
    "scalar": (
        TOY + "toy.cache_scale = 7.0",
        "quack.toy.cache_scale differs (shipped 2.0, now 7.0)",
    ),
    "item": (TOY + "toy._cache['offset'] = 7.0", OF_TOY),
    "attribute": (TOY + "toy.SETTINGS.shift = 7.0", OF_TOY),
    "numeric": (TOY + "toy.STEP = cutlass.Float32(7.0)", OF_TOY),
    "default": (TOY + "toy.weight.__defaults__ = (7.0,)", OF_TOY),
    "inherited": (TOY + "toy.Base.factor = 7.0", OF_TOY),
    "override": (TOY + "toy.Toy.more = lambda _: 7.0", "quack.toy.Toy.more leads to __main__."),
    "builtin": (TOY + "toy.min = max", OF_TOY),
    "late": (
        "import quack.late as late; late.BIAS = 7.0",
        "quack.late.BIAS differs (shipped 1.0, now 7.0)",
    ),
    "unimported": (
        "os.environ['UNPATCHED'] = ''",
        "quack.late.SCALE differs (shipped 2.0, now 1.0)",
    ),
    "rsqrt": (
        "cutlass.cute.math.rsqrt = lambda x: x",
        "cutlass.cute.math.rsqrt leads to __main__.<lambda>",
    ),
    "operator": (
        "kind = cutlass.base_dsl.typing.Numeric; kind.__mul__ = kind.__add__",
        "a global or a class of cutlass.base_dsl.typing differs",
    ),
    "table": (
        "home = cutlass.memory.get_smem_capacity_in_bytes.__globals__\n"
        "home['SMEM_CAPACITY_MAP']['sm_90'] = 7",
        "a global or a class of cutlass.",
    ),
    "second": (
        TOY + "runpy.run_path('main.py', run_name='__main__'); toy._cache['offset'] = 7.0",
        OF_TOY,
    ),
}


@pytest.fixture
def reading(shipped):
    toy = (PROGRAMS / "toy.py").read_bytes()
    files = {"more/toy_py": toy, "more/late_py": "BIAS = SCALE = 1.0\n"}
    return shipped(PROGRAMS / "reading.py", **files)


def test_each_change_is_traced_again_and_named_and_then_misses(reading):
    others = {"none": "", "argument": "os.environ['THREADS'] = '2'"}
    said = reading.after_each("main", {name: own for name, (own, _) in CHANGES.items()} | others)
    assert said["none"] == ""
    assert "self.threads=2" in said["argument"]
    for name, (_, cause) in CHANGES.items():
        assert TRACED in said[name], name
        assert cause in said[name], name
        assert "from other source: the traced module differs" in said[name], name


def test_check_loads_the_shortcut_and_fails_if_tracing_gives_other_code(reading, monkeypatch):
    """No shortcut covers a variable that lacks the library's prefix."""
    assert (reading.report["check"]["traced"], reading.report["check"]["notes"]) == ([], [])
    monkeypatch.setenv("UNSEEN", "1")
    report = reading.json("check", "--host-code", status=1)
    assert not report["misses"]
    assert ["gives other code" in each["message"] for each in report["changed"]] == [True]
