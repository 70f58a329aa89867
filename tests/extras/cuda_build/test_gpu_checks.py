"""The checks for a GPU pass with right kernels and fail with wrong ones, on the double."""

import pytest

from kbundle.model.devices import find_device
from tests.gpu import checks, examples, rehearsal
from tests.gpu.program import Program


def test_the_check_of_generic_code_fails_once_a_served_kernel_is_wrong(tmp_path, monkeypatch):
    for name, value in rehearsal.environment(tmp_path / "machine").items():
        monkeypatch.setenv(name, value)
    (plan,) = (plan for plan in checks.PLANS if plan.program == "generic")
    (check,) = plan.checks
    program = Program(plan.program, tmp_path, find_device("h100"), 600, plan.capture)
    check(program, {})
    monkeypatch.setenv(rehearsal.FAULT, rehearsal.fault("scale", "too large"))
    with pytest.raises(AssertionError, match="errors over 0"):
        check(program, {})


def test_the_capture_example_fails_its_comparison_if_a_kernel_writes_zeros(project, tmp_path):
    machine = rehearsal.environment(tmp_path / "machine")
    project.write(examples.files("recipe"))
    right = examples.outputs(project, env=machine)
    examples.compare(right, right)
    # The loss barely depends on this kernel, and the weights move too little to show it.
    fault = rehearsal.fault("silu_backward", "zeros", only_served=False)
    with pytest.raises(AssertionError, match="errors over"):
        examples.compare(examples.outputs(project, env=machine | {rehearsal.FAULT: fault}), right)
