"""A dynamic graph serves any size in any order, and `ship` names the sizes that would miss."""

import json
import pickle
import re

import pytest
from filelock import FileLock

from kbundle.bundle.reader import Bundle
from tests.extras.capture.program import Program
from tests.extras.cuda_build.strict_launches import Address
from tests.extras.cuda_build.test_programs import PROGRAMS, RUN, on_machine

SHIPPED = ["100", "5000", "1000000"]
TABLE = 'untuned = "first"\nhost_code = true'


@pytest.fixture
def app(shared_folder):
    """The program is shipped once, and stock torch runs it once in the workload's order."""
    program = Program(shared_folder / "sizes" / "app")
    with FileLock(shared_folder / "sizes.lock"):
        if not (program / "stock.pickle").exists():
            program.capture({"main.py": (PROGRAMS / "sizes.py").read_bytes()}, table=TABLE)
            program.edit("kbundle.toml", '"main.py"', '"main.py", "100", "1000000"')
            program.json("replay")
            program.json("prune")
            stock, _ = on_machine(program, ["python", "main.py", *SHIPPED])
            program.write({"stock.pickle": pickle.dumps(stock)})
    return program


def without_addresses(launch):
    numbers = [[w for w in words if not isinstance(w, Address)] for words in launch.arguments]
    return launch.name, launch.code, launch.grid, launch.block, launch.shared, str(numbers)


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ([], ["1000000", "5000", "100"]),
        (["--host-code"], ["1000000", "5000", "100"]),
        ([], ["5000", "1000000", "100"]),
    ],
    ids=["reversed", "reversed with host code", "a new size first"],
)
def test_any_first_size_gets_the_launches_of_stock_torch_in_the_workloads_order(
    app, tmp_path, flags, sizes
):
    command, log = [*RUN, *flags, "--", "python", "main.py", *sizes], tmp_path / "misses"
    served, _ = on_machine(app, command, KBUNDLE_MISS_LOG=str(log))
    stock = pickle.loads((app / "stock.pickle").read_bytes())
    assert {*map(without_addresses, served)} <= {*map(without_addresses, stock)}

    variants = Bundle(app / "app.kbundle").variants()
    blocks = {variant.function.code: variant.candidate.params["XBLOCK"] for variant in variants}
    for word, order in (("softmax", sizes), ("cos", sizes[::-1])):
        name = next(launch.name for launch in served if word in launch.name)
        own = [launch for launch in served if launch.name == name]
        block = blocks[own[0].code]
        assert [launch.grid[0] for launch in own] == [-(-int(rows) // block) for rows in order]

    logged = [json.loads(line) for line in log.read_text().splitlines()]
    assert {line["reason"] for line in logged} == {"fewer assumptions"}
    names = {re.sub(r"^inductor\.|_\w{8}$", "", line["kernel"]) for line in logged}
    assert names == {launch.name for launch in served}


def test_check_lists_the_kernels_of_another_first_size_as_inexact(app):
    report = app.json("check", "--", "python", "main.py", "1000000")
    assert report["misses"] == report["changed"] == []
    messages = " ".join(item["message"] for item in report["approximate"])
    assert re.search(r"_sin_\w+ with x.size\(0\)=1000000 runs code for x.size\(0\)=100\.", messages)
    assert "_cos_" not in messages


def test_a_first_call_whose_dimensions_are_equal_gets_the_shipped_graph(program):
    source = (PROGRAMS / "equal_sizes.py").read_bytes()
    program.capture({"main.py": source}, table='untuned = "first"')
    program.edit("kbundle.toml", '"main.py"', '"main.py", "4x12"')
    program.json("replay")
    program.json("prune")
    assert program.json("check", "--", "python", "main.py", "8x8", "5x9")["misses"] == []


def test_a_replay_names_each_risk_and_none_once_its_advice_is_followed(program):
    program.capture({"main.py": (PROGRAMS / "risks.py").read_bytes()}, table='untuned = "first"')
    notes = program.json("replay")["notes"]
    assert [re.match(r"warning\[(.*?)\]: (\S+): (\S+)", note).groups() for note in notes] == [
        ("one-size", "main.py:16", "Cached.forward"),
        ("first-size", "main.py:20", "automatic"),
        ("never-size-one", "main.py:28", "square"),
        ("size-range", "main.py:24", "padded"),
        ("equal-sizes", "main.py:28", "square"),
    ]
    lines = ["mark_dynamic(x, 0)", "mark_dynamic(x, 0)", "zeros(1, 1)", "zeros(4)", "zeros(6, 7)"]
    assert [line in note for line, note in zip(lines, notes, strict=True)] == [True] * 5
    assert "self.cache of shape (1, 1, 8)" in notes[0]
    program.edit("kbundle.toml", '"main.py"', '"main.py", "advised"')
    assert program.json("replay")["notes"] == []
