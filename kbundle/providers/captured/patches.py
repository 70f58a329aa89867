"""As a program, makes every patch that capture would, and prints their names for `doctor`."""

import json
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from kbundle.dryrun.start import DryRun
from kbundle.hooks import patching
from kbundle.hooks.table import JITS
from kbundle.hooks.versions import UnsupportedError
from kbundle.hooks.watching import POPEN, pending_imports
from kbundle.model.devices import BUILT_IN
from kbundle.providers.captured.activation import install
from kbundle.providers.captured.serving import Server
from kbundle.runtime.devices.current import substitute_throughout
from kbundle.runtime.devices.dry import DryDevice

if __name__ == "__main__":
    substitute_throughout(DryDevice(device := BUILT_IN["h100"]))
    dry_run = DryRun(device, 1, False, Path(tempfile.gettempdir()))
    if has_torch := find_spec("torch"):
        dry_run.before_torch()
        import_module("torch")
        if not dry_run.load_error:
            dry_run.after_torch()
    for name, jit in JITS.items():
        with suppress(ModuleNotFoundError, UnsupportedError):
            import_module(jit.module)
            install(name, Server([]))
    for module in pending_imports():
        with suppress(ModuleNotFoundError):
            import_module(module)
    if has_torch and dry_run.load_error:
        # Last, since these patches end the process if a JIT uses CUDA as it is imported.
        dry_run.after_torch()
    found = {"hooks": {POPEN}}
    for patch in patching.patches:
        found.setdefault(".".join(patch.by.split(".")[1:3]), set()).add(patch.name)
    json.dump([{by: sorted(names) for by, names in found.items()}, patching.refusals], sys.stdout)
