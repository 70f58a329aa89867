"""Ships the files that FlashInfer reads from its folder of cubins: kernels, checksums and headers.

FlashInfer gets a folder of kbundle's in place of its own. That holds only what it has asked for,
so a reader that goes unseen fails in the replay, and not first in production.
"""

import hashlib
import os
import sys
from pathlib import Path
from typing import Any

from kbundle.hooks.patching import patch
from kbundle.jits.flashinfer.files import place, read
from kbundle.model.builds import Build
from kbundle.providers.captured.answers import Answers

NAME = "flashinfer.cubins"
"""The name of all these files but libraries. They are much alike, and one name puts them in one
compressed part of the bundle."""
_KINDS = {".cubin": "cubin", ".so": "library", ".o": "library"}


def install(answers: Answers, folder: Path) -> None:
    """Give FlashInfer `folder` for its cubins, and fill that on demand.

    Other modules import `get_artifact` by name, so this patches the two functions that it calls.
    """
    loader = sys.modules["flashinfer.jit.cubin_loader"]
    stock_load, stock_download = loader.load_cubin, loader.download_file
    own = loader.FLASHINFER_CUBIN_DIR
    # A replay has an empty cache, and the user's earlier downloads are not in it.
    supply = _Supply(answers, folder, [own, Path.home() / ".cache/flashinfer/cubins"])
    checked: set[Path] = set()

    def load_cubin(cubin_path: str, sha256: str) -> Any:
        if (path := Path(cubin_path)).is_relative_to(folder):
            checked.add(path)
            if (data := supply.provide(path, sha256)) is not None:
                return data
        return stock_load(cubin_path, sha256)

    def download_file(source: str, destination: str, *args: Any, **options: Any) -> Any:
        """Supply or record a direct download, such as a list of checksums, which has none."""
        is_direct = (path := Path(destination)).is_relative_to(folder) and path not in checked
        if is_direct and supply.provide(path, None) is not None:
            return True
        outcome = stock_download(source, destination, *args, **options)
        if is_direct and outcome:
            supply.provide(path, None)
        return outcome

    patch(loader, load_cubin=load_cubin, download_file=download_file)
    for name, module in [*sys.modules.items()]:
        if name.startswith("flashinfer.") and vars(module).get("FLASHINFER_CUBIN_DIR") == own:
            patch(module, FLASHINFER_CUBIN_DIR=folder)


class _Supply:
    def __init__(self, answers: Answers, folder: Path, origins: list[Path]) -> None:
        self._answers, self._folder, self._origins = answers, folder, [*origins, folder]

    def provide(self, path: Path, sha256: str | None) -> bytes | None:
        """Write the bundle's copy of a file to `path`, or else this machine's, and return it.

        Returns None if the file must be downloaded.
        """
        file = path.relative_to(self._folder)
        # The name says how FlashInfer will use it, so a bundle cannot pass a library off as data.
        kind = _KINDS.get(path.suffix, "file")
        name = f"flashinfer.{path.stem}" if kind == "library" else NAME
        inputs = {"the file": file, "its checksum": sha256}
        build = Build.of("flashinfer", name, inputs)
        is_captured = not self._answers.skips(name)
        shipped = self._answers.shipped(build) if is_captured else None
        copies = (bytes(a.data) for a in (shipped.artifacts if shipped else ()) if a.kind == kind)
        if (data := next((c for c in copies if _matches(c, sha256)), None)) is None:
            local = (read(origin / file) for origin in self._origins)
            data = next((c for c in local if c is not None and _matches(c, sha256)), None)
            if is_captured:
                found = build if data is None else build.giving(_sha256(data), **{kind: data})
                self._answers.took(found, f"the file {file}")
        if data is not None:
            place(path, data)
        return data


def _matches(data: bytes, sha256: str | None) -> bool:
    is_unchecked = sha256 is None or os.environ.get("FLASHINFER_CUBIN_CHECKSUM_DISABLED")
    return bool(is_unchecked) or _sha256(data) == sha256


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
