"""Runs the first stage with no GPU: `python -m tests.gpu.rehearsal RESULTS.json [PROGRAM]...`.

The driver is the strict double, and `player` computes what is launched on it. This shows that the
checks run and can fail. It shows nothing of machine code, or of a real driver.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from kbundle.hooks.watching import after_import
from tests.extras.cuda_build import machine

HERE = Path(__file__).parent
FAULT = "REHEARSAL_FAULT"
"""The variable that breaks kernels. `fault` makes its value."""
_DRIVER = "REHEARSAL_DRIVER"


def environment(folder):
    """Return the variables of a machine with one H100 that computes its launches."""
    variables = machine.environment(folder, strict=True)
    return variables | {
        _DRIVER: variables["TRITON_LIBCUDA_PATH"],
        "PYTHONPATH": os.pathsep.join(map(str, [HERE / "site", HERE.parents[1]])),
        # A pool of workers would only cost time here.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def fault(kernel, kind, *, only_served=True):
    """Describe a fault in the kernels whose names hold `kernel`. `kind` is in `player.FAULTS`."""
    return json.dumps({"kernel": kernel, "kind": kind, "only_served": only_served})


def ir_path(cubin):
    """Return where a cubin's IR is kept. It is in kbundle's cache, which a dry run may write."""
    return Path(os.environ["KBUNDLE_CACHE"], "rehearsal", hashlib.sha256(cubin).hexdigest())


def start():
    """Set up this process. In a dry run, kbundle has put its own driver in the double's place."""
    after_import("triton.compiler.compiler", _keep_ir)
    if os.environ["TRITON_LIBCUDA_PATH"] == os.environ[_DRIVER]:
        machine.start()
        after_import("torch", lambda: sys.modules["torch"].cuda._lazy_call(_play))


def _keep_ir():
    """Keep the IR of all that Triton compiles, since a bundle has only the cubin."""
    from kbundle.system.files import write_file

    compiled = sys.modules["triton.compiler.compiler"].CompiledKernel
    stock = compiled.__init__

    def init(self, *args, **kwargs):
        stock(self, *args, **kwargs)
        write_file(ir_path(self.asm["cubin"]), self.asm["ttir"].encode())

    compiled.__init__ = init


def _play():
    from tests.gpu import player

    chosen = json.loads(os.environ.get(FAULT, "null"))
    if chosen and ("KBUNDLE_SERVE" in os.environ or not chosen["only_served"]):
        player.install(ir_path, chosen["kernel"], chosen["kind"])
    else:
        player.install(ir_path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        command = [sys.executable, "-m", "tests.gpu.quick", "--limit", "600", *sys.argv[1:]]
        sys.exit(subprocess.call(command, env=environment(Path(temporary))))
