"""A served program starts CUDA no sooner than a stock one does."""

import json

from tests.extras.capture.program import script
from tests.extras.cuda_build.test_programs import RUN, on_machine, start


def test_cuda_starts_at_the_first_launch_and_a_forked_child_can_make_it(program):
    command = start(program, "starting.py")
    program.json("ship")

    def run(*words, **env):
        _, done = on_machine(program, [*words, "late"], PYTORCH_NVML_BASED_CUDA_CHECK="1", **env)
        return dict(map(json.loads, done.stdout.splitlines()))

    stock = run(*command)
    assert [step for step, started in stock.items() if started] == ["launch"]
    assert run(*RUN, "--", *command, CC="/nonexistent/cc") == stock
    assert run(*command, "serve", CC="/nonexistent/cc") == stock


ASKING = """
    @triton.constexpr_function
    def count():
        from triton.runtime import driver
        return driver.active.utils.get_device_properties(0)["multiprocessor_count"]

    @triton.jit
    def fill(x):
        tl.store(x, count())

    source = triton.compiler.ASTSource(fill, {"x": "*fp32"})
    kernel = triton.compile(source, target=triton.backends.compiler.GPUTarget("cuda", 90, 32))
    kernel[(1, 1, 1)](Buffer())
"""


def test_a_kernel_that_asks_about_the_card_gets_that_cards_code_before_cuda_has_started(program):
    cards = "h100", "h100-pcie"
    program.capture({"main.py": script(ASKING)}, devices=cards).json("ship")
    full, pcie = (program.served(device=card).launches for card in cards)
    assert full != pcie
