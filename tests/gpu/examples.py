"""The capture examples, changed to save outputs that every one of their kernels decides.

Those are gradients, and not weights: a few steps move a weight by less than bfloat16's rounding,
even if a kernel writes zeros.
"""

import subprocess
import sys

import numpy as np

from tests.gpu import comparisons
from tests.gpu.program import PROGRAMS
from tests.project import RECIPES, ROOT

TOLERANCE = 3e-2
"""A few steps of bfloat16, as a share of an output's largest magnitude."""
_CAPTURE = ROOT / "tests/extras/capture"
_EXAMPLES = {
    # The gradients are gone by the end, and AdamW's first moment is their weighted sum.
    "recipe": (
        RECIPES / "capture/train.py",
        '{str(n): state["exp_avg"] for n, state in enumerate(optimizer.state.values())}',
    ),
    "llama": (_CAPTURE / "llama.py", "{name: x.grad for name, x in model.named_parameters()}"),
    "gla": (_CAPTURE / "gla.py", "{str(n): x for n, x in enumerate(sum(results, ()))}"),
}
"""Each example's file, and an expression for its outputs."""


def files(name):
    """Return the files of a project that runs this example with a fixed seed."""
    path, outputs = _EXAMPLES[name]
    text = _edited(path.read_text(), "import torch\n", "import torch\ntorch.manual_seed(0)\n")
    if name == "gla":
        text = _edited(text, "return output\n", "return output, q.grad, k.grad, v.grad, g.grad\n")
    text += f"\nfrom saving import save\nsave({outputs})\n"
    return {"main.py": text.encode(), "saving.py": (PROGRAMS / "saving.py").read_bytes()}


def outputs(project, *prefix, env=None):
    (path := project / "outputs.npz").unlink(missing_ok=True)
    command = [*prefix, sys.executable, "main.py", path]
    subprocess.run(command, cwd=project.folder, env=env, check=True)
    with np.load(path) as arrays:
        return dict(arrays)


def compare(served, stock):
    comparisons.same_outputs(served, stock, TOLERANCE, {})


def _edited(text, old, new):
    assert old in text, f"the example no longer has {old!r}"
    return text.replace(old, new, 1)
