"""Under `-m gpu`, what is not installed skips the tests that need it, by name."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from kbundle.compiler.cuda.toolkit import find_nvrtc


class SkippableModule(pytest.Module):
    """A test file that is skipped if it imports an absent package. Other errors stay errors."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            name = (
                error.__cause__.name if isinstance(error.__cause__, ModuleNotFoundError) else None
            )
            if not name or name.partition(".")[0] in ("kbundle", "tests"):
                raise
            pytest.skip(f"{self.nodeid} {reason([name])}")


def needed_by(item):
    """What a test needs and this environment lacks."""
    modules = [name for marker in item.iter_markers("needs") for name in marker.args]
    names = [name for name in modules if not _is_installed(name)]
    if "llm_build" in item.fixturenames and not _has_cub():
        names.append("CUB's headers (nvidia-cuda-cccl)")
    return names


def reason(names):
    return f"needs what is not installed: {', '.join(names)}"


def _is_installed(module):
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def _has_cub():
    nvrtc = find_nvrtc()
    return bool(nvrtc) and any(Path(folder, "cub").is_dir() for folder in nvrtc.include)
