"""The capture examples on hardware: their outputs against stock Triton's, and dry against real."""

import json
import sys

import pytest

from kbundle.runtime.devices import driver
from tests.gpu import examples

pytestmark = [pytest.mark.gpu, pytest.mark.needs("torch", "triton")]


@pytest.fixture(
    params=[
        "recipe",
        pytest.param("llama", marks=pytest.mark.needs("transformers", "liger_kernel")),
        pytest.param("gla", marks=pytest.mark.needs("fla")),
    ]
)
def app(request, program):
    program.capture(examples.files(request.param), workload='readback = "zeros"')
    card = driver.gpus()[0].profile
    described = (
        f'{{ name = "{card.name}", capability = "{card.sm / 10}", sm_count = {card.sm_count}, '
        f"max_shared = {card.max_shared} }}"
    )
    program.edit("kbundle.toml", "'h100'", described)
    return program


def test_a_served_program_computes_what_stock_triton_does(app):
    app.json("ship", "--tune", "--budget", 1, "--require-tuned")
    run = sys.executable, "-m", "kbundle", "run", "app.kbundle", "--on-miss", "error", "--"
    examples.compare(examples.outputs(app, *run), examples.outputs(app))


def test_a_dry_trace_has_the_candidates_of_a_real_one(app):
    def candidates(*flags):
        (trace,) = app.json("replay", *flags)["traces"]
        launches = json.loads((app / trace["path"]).read_text())["captured"]["launches"]
        return {(item["hash"], item["source"]) for item in launches}

    assert candidates() == candidates("--on-device")
