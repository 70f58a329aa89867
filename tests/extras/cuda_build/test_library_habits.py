"""What the gallery's libraries rely on in Triton, though Triton does not promise it."""

from tests.extras.capture.program import script

RELAUNCH = """
    import sys

    @triton.jit
    def fill(x, n, step, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK) * step
        tl.store(x + at, 1.0, at < n)

    x, step = Buffer(), int(sys.argv[1]) if sys.argv[1:] else 3
    kernel = fill[(2,)](x, 40, step, BLOCK=64)
    kernel[2, 1, 1](x, 40, step)
    if step == 1:
        kernel[2, 1, 1](x, 40)
    if step == 5:
        kernel[2, 1, 1](x)
"""


def test_a_compiled_kernel_can_be_launched_without_its_last_constants(program):
    program.capture({"main.py": script(RELAUNCH)}).run("ship")
    first, again = program.served().launches
    assert again == first
    # Triton makes a constant of 1, and the shipped code still takes it as an argument.
    first, *again = program.served(1).launches
    assert again == [first, first]
    refused = program.served(5, status=1).stderr
    assert "main.fill() missing 2 required positional arguments: 'n' and 'step'" in refused
