"""A served launch is stock's in its code, its geometry and each byte of its arguments."""

import pickle
from typing import NamedTuple

import pytest
from filelock import FileLock

from tests.extras.capture.program import Program
from tests.extras.cuda_build.strict_launches import Address
from tests.extras.cuda_build.test_programs import PROGRAMS, RUN, on_machine

EXACT = ["eager", "compiled", "host_descriptors", "one_rank"]
ONE = [(1).to_bytes(4, "little")]
PLACE_OF_THE_ONE = {"scale": 2, "triton_red_fused_mul_sum_0": 2}
"""Of the parameter that generic code has and stock's lacks: `n`, and Inductor's `xnumel`."""


class Runs(NamedTuple):
    stock: list
    served: list
    in_capture: list
    """What `first_in_capture` launched after those."""
    printed: str


@pytest.fixture(params=[[], ["--host-code"]], ids=["traced", "shipped graphs"])
def runs(request, shared_folder):
    """The program is shipped once, and run once in each way, for all tests."""
    program, flags = Program(shared_folder / "launches" / "app"), request.param
    command = ["python", "main.py", *EXACT, "inexact"]

    def once(name, make):
        with FileLock(program / f"{name}.lock"):
            if not (kept := program / f"{name}.pickle").exists():
                kept.write_bytes(pickle.dumps(make()))
        return pickle.loads(kept.read_bytes())

    def ship():
        program.write({"main.py": (PROGRAMS / "launches.py").read_bytes()})
        replayed = "python", "main.py", *EXACT, "reduction", "first_in_capture"
        program.run("init", "--device", "h100", "--gpus", 2, "--", *replayed)
        program.edit("kbundle.toml", "generic = false", "generic = true\nhost_code = true")
        program.json("ship")
        return on_machine(program, command)[0]

    def serve():
        words = [*RUN, *flags, "--", *command, "first_in_capture"]
        return on_machine(program, words, CC="/nonexistent/cc")

    stock, (served, done) = once("stock", ship), once(f"served{len(flags)}", serve)
    assert ("cached graphs: 0" not in done.stdout) == bool(flags)
    return Runs(stock, served[: len(stock)], served[len(stock) :], done.stderr)


def test_a_served_launch_differs_from_stocks_only_by_the_ones_that_generic_code_takes(runs):
    inexact = []
    for stock, served in zip(runs.stock, runs.served, strict=True):
        if served.code != stock.code:
            inexact.append(stock.name)
            arguments = stock.arguments.copy()
            arguments.insert(PLACE_OF_THE_ONE[stock.name], ONE)
            stock = stock._replace(code=served.code, arguments=arguments)
        assert served == stock
    assert inexact == ["scale", "scale", "triton_red_fused_mul_sum_0"]


def test_the_log_has_what_the_program_passed(runs):
    first, on_a_stream, tiled, *_ = runs.served
    assert (first.grid, first.block, on_a_stream.stream) == ((2, 3, 4), (64, 1, 1), 1)
    x, y = Address(0, 0, 2048, 0), Address(0, 1, 2048, 0)
    assert first.arguments[:2] == [[x._replace(offset=16)], [y._replace(offset=32)]]
    assert on_a_stream.arguments[:3] == [[y], [x], [(100).to_bytes(4, "little")]]
    assert tiled.arguments[0][0] == Address(0, 2, 65536, 32768)
    assert tiled.shared > 48 << 10


def test_inductors_tensor_maps_need_no_c_compiler(runs):
    if not (launches := [launch for launch in runs.served if "fused_exp" in launch.name]):
        pytest.skip("this torch has no enable_host_side_tma")
    assert {len(launch.arguments[0]) * 8 for launch in launches} == {128}


def test_a_graph_that_is_compiled_on_one_rank_runs_on_each_gpu(runs):
    if not (launches := [launch for launch in runs.served if "fused_tanh" in launch.name]):
        pytest.skip("this torch has no compile_on_one_rank")
    assert [launch.device for launch in launches] == [0, 1, 0]


def test_an_untuned_kernel_is_not_benchmarked_in_a_stream_capture(runs):
    names = "triton_red_fused_sum_0", "shift"
    assert [(launch.name, launch.from_graph) for launch in runs.in_capture] == [
        (name, True) for name in names
    ]
    assert runs.printed.count("takes its first config") == len(names)
