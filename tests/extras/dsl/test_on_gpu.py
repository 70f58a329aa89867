"""CuTe DSL, quack, FlashAttention 4 and TileLang on hardware: served outputs against stock ones."""

import subprocess
import sys

import pytest

from kbundle.runtime.devices import driver
from tests.extras.dsl.conftest import GALLERY, PROGRAMS, STRICT
from tests.extras.dsl.test_cute import HELPER

pytestmark = pytest.mark.gpu
CASES = {
    "cute": (PROGRAMS / "routes.py", "[compiled, foreign]"),
    "quack": (GALLERY / "quack/main.py", "[x.grad, weight.grad, gemm(x.detach(), x.detach().T)]"),
    "attention": (GALLERY / "flash-attention/main.py", "[out, q.grad, k.grad, v.grad]"),
    "tilelang": (GALLERY / "tilelang/main.py", "[product]"),
}


@pytest.mark.parametrize("where", [[], ["--on-device"]], ids=["dry", "on device"])
@pytest.mark.parametrize("case", CASES)
def test_a_served_program_computes_what_the_stock_one_does(app, case, where):
    import torch

    def outputs(*prefix):
        subprocess.run([*prefix, sys.executable, "main.py", "save"], cwd=app.folder, check=True)
        return torch.load(app / "outputs.pt")

    (main, tensors), card = CASES[case], driver.gpus()[0].profile
    text = main.read_text().replace("torch.ones(", "torch.randn(")
    text = text.replace("import torch\n", "import torch\ntorch.manual_seed(0)\n", 1)
    text += f"import sys\nkept = {tensors}\nif 'save' in sys.argv: torch.save(kept, 'outputs.pt')\n"
    app.of(main, 'host_code = true\nuntuned = "first"', helper_py=HELPER, main_py=text.encode())
    described = (
        f'{{ name = "{card.name}", capability = "{card.sm / 10}", sm_count = {card.sm_count}, '
        f"max_shared = {card.max_shared} }}"
    )
    app.edit("kbundle.toml", "'h100'", described)
    app.json("ship", *where)
    served = outputs(sys.executable, "-m", "kbundle", "run", "app.kbundle", *STRICT, "--")
    torch.testing.assert_close(served, outputs(), rtol=2e-2, atol=2e-2)
