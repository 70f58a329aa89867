"""The capture examples on hardware: their outputs against stock Triton's, and dry against real."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kbundle.runtime.devices import driver
from tests.project import RECIPES

pytestmark = pytest.mark.gpu
HERE = Path(__file__).parent
SAVING = """
import os
if "OUTPUTS" in os.environ:
    torch.save([tensor.detach().float().cpu() for tensor in {}], os.environ["OUTPUTS"])
"""
PROGRAMS = {
    "recipe": (RECIPES / "capture" / "train.py", "[loss, *up.parameters()]"),
    "llama": (HERE / "llama.py", "model.parameters()"),
    "gla": (HERE / "gla.py", "results"),
}


@pytest.fixture(
    params=[
        "recipe",
        pytest.param("llama", marks=pytest.mark.needs("transformers", "liger_kernel")),
        pytest.param("gla", marks=pytest.mark.needs("fla")),
    ]
)
def app(request, program):
    path, outputs = PROGRAMS[request.param]
    text = path.read_text().replace("import torch\n", "import torch\ntorch.manual_seed(0)\n", 1)
    program.capture(
        {"main.py": (text + SAVING.format(outputs)).encode()}, workload='readback = "zeros"'
    )
    card = driver.gpus()[0].profile
    described = (
        f'{{ name = "{card.name}", capability = "{card.sm / 10}", sm_count = {card.sm_count}, '
        f"max_shared = {card.max_shared} }}"
    )
    program.edit("kbundle.toml", "'h100'", described)
    return program


def outputs(app, *prefix):
    env = os.environ | {"OUTPUTS": "outputs.pt"}
    subprocess.run([*prefix, sys.executable, "main.py"], cwd=app.folder, env=env, check=True)
    return torch.load(app / "outputs.pt")


def test_a_served_program_computes_what_stock_triton_does(app):
    app.json("ship", "--tune", "--budget", 1, "--require-tuned")
    run = sys.executable, "-m", "kbundle", "run", "app.kbundle", "--on-miss", "error", "--"
    torch.testing.assert_close(outputs(app, *run), outputs(app), rtol=2e-2, atol=2e-2)


def test_a_dry_trace_has_the_candidates_of_a_real_one(app):
    def candidates(*flags):
        (trace,) = app.json("replay", *flags)["traces"]
        launches = json.loads((app / trace["path"]).read_text())["captured"]["launches"]
        return {(item["hash"], item["source"]) for item in launches}

    assert candidates() == candidates("--on-device")
