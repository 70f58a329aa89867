import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests.host import HostError, HostProgram

NARROW = {"__half": np.float16, "__nv_bfloat16": ml_dtypes.bfloat16}


@pytest.fixture(scope="module")
def program():
    entries = ["count_visits", "reverse<true>", "reverse<false>", "swap_lanes"]
    for ctype in NARROW:
        entries += [f"convert<float, {ctype}>", f"convert<{ctype}, float>"]
    return HostProgram(Path(__file__).with_name("probes.cu"), [], {"STEP": 3}, entries)


def pointer(array):
    return struct.pack("P", array.ctypes.data)


def integer(value):
    return struct.pack("i", value)


def convert(program, entry, source, dtype):
    result = np.empty(source.shape, dtype)
    program.launch(entry, [1], [1], 0, [pointer(source), pointer(result), integer(source.size)])
    return result


def test_every_thread_of_every_block_runs_once(program):
    visits = np.zeros(2 * 3 * 4 * 5 * 3 * 7, np.float32)
    program.launch("count_visits", (2, 3, 4), (5, 3, 7), 0, [pointer(visits)])
    assert (visits == 3).all()


def test_barrier_makes_shared_writes_visible_across_warps(program):
    x = np.arange(100, dtype=np.float32)
    program.launch("reverse<true>", [1], [100], x.nbytes, [pointer(x)])
    assert x.tolist() == list(reversed(range(100)))


def test_missing_barrier_shows_as_nan(program):
    x = np.arange(100, dtype=np.float32)
    program.launch("reverse<false>", [1], [100], x.nbytes, [pointer(x)])
    assert np.isnan(x[0])


def test_write_past_dynamic_shared_memory_is_an_error(program):
    x = np.arange(100, dtype=np.float32)
    with pytest.raises(HostError, match="past its dynamic shared memory"):
        program.launch("reverse<true>", [1], [100], x.nbytes - 4, [pointer(x)])


def test_shuffle_exchanges_values_within_each_warp(program):
    x = np.arange(64, dtype=np.float32)
    program.launch("swap_lanes", [1], [64], 0, [pointer(x), integer(64)])
    assert x.tolist() == [thread ^ 5 for thread in range(64)]


def test_shuffle_with_a_missing_lane_fails_without_harming_the_next_launch(program):
    x = np.arange(32, dtype=np.float32)
    with pytest.raises(HostError, match="never reached it"):
        program.launch("swap_lanes", [1], [32], 0, [pointer(x), integer(20)])
    program.launch("swap_lanes", [1], [32], 0, [pointer(x), integer(32)])
    assert x.tolist() == [thread ^ 5 for thread in range(32)]


def test_arguments_of_the_wrong_size_are_refused(program):
    with pytest.raises(HostError, match=r"\[8, 4\] bytes, not \[8, 8\]"):
        program.launch("swap_lanes", [1], [32], 0, [bytes(8), bytes(8)])


def test_symbols_are_those_of_a_cubin(program):
    assert program.symbols["swap_lanes"] == "swap_lanes"
    assert program.symbols["_Z7convertIf6__halfEvPKT_PT0_i"] == "convert<float, __half>"


def test_compile_error_carries_the_compilers_message(tmp_path):
    (tmp_path / "broken.cu").write_text("__global__ void broken() { undeclared(); }")
    with pytest.raises(HostError, match="undeclared"):
        HostProgram(tmp_path / "broken.cu", [], {}, ["broken"])


@pytest.mark.parametrize("ctype", NARROW)
def test_every_16_bit_value_widens_exactly(program, ctype):
    values = np.arange(2**16, dtype=np.uint16).view(NARROW[ctype])
    widened = convert(program, f"convert<{ctype}, float>", values, np.float32)
    np.testing.assert_array_equal(widened, values.astype(np.float32))


@pytest.mark.parametrize("ctype", NARROW)
def test_narrowing_rounds_as_numpy_does_at_and_around_every_tie(program, ctype):
    steps = np.arange(2**20, dtype=np.uint32) << 12
    values = np.concatenate([steps - 1, steps, steps + 1]).view(np.float32)
    narrowed = convert(program, f"convert<float, {ctype}>", values, NARROW[ctype])
    with np.errstate(over="ignore", invalid="ignore"):
        expected = values.astype(NARROW[ctype]).astype(np.float32)
    np.testing.assert_array_equal(narrowed.astype(np.float32), expected)
