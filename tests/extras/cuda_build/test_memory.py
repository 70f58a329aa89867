"""`check` fails if a kernel follows the GPU's memory, of which a real card has another amount."""

import pytest

MAIN = """
    import torch, triton
    import triton.language as tl

    @triton.jit
    def clear(cache, SLOTS: tl.constexpr):
        tl.store(cache, SLOTS)

    clear[(1,)](torch.empty(1, device="cuda"), {slots})
"""
CAUSE = "compiles a size that it takes from the GPU's memory"


def start(program, slots):
    program.write({"main.py": MAIN.format(slots=slots)})
    program.run("init", "--device", "h100", "--", "python", "main.py")


@pytest.mark.parametrize(
    "memory", ["torch.cuda.mem_get_info()[0]", "torch.cuda.get_device_properties(0).total_memory"]
)
def test_a_constant_that_follows_the_memory_fails_the_check(program, memory):
    start(program, f"{memory} >> 26")
    assert CAUSE in program.fails("ship")


def test_whole_gibibytes_pass_and_another_miss_is_not_blamed_on_the_memory(program):
    start(program, "round(torch.cuda.mem_get_info()[1] / 2**30)")
    program.run("ship")
    program.edit("main.py", "round(", "1 + round(")
    error = program.fails("check")
    assert "does not cover" in error
    assert CAUSE not in error
