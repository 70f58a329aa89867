"""Runs the programs of the capture benchmarks, over the no-op double."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from tests import double


def answer(folder: Path, *words: str, **settings: str) -> Any:
    """The JSON that Python prints, run in `folder` with these words and variables."""
    variables = {
        **double.environment(quiet=True),
        "PYTHONPATH": str(Path(__file__).parent.parent),
        "KBUNDLE_CACHE": str(folder / "cache"),
        "TRITON_DEFAULT_FP_FUSION": "1",
    }
    command, env = [sys.executable, *words], os.environ | variables | settings
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} failed:\n{done.stderr}")
    return json.loads(done.stdout)
