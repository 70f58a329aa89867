"""Picks out the user's own files in a sandbox, and changes what a compiler sees of them."""

import os
import re
from collections.abc import Mapping, Sequence

from kbundle.compiler.sandbox import Sandbox

BYTE_ORDER_MARK = "\xef\xbb\xbf"
_CCCL = re.compile(r"/(?:cuda/(?:std/|__)|cub/|thrust/)(?!.*\.cu$)")
_NOTICE = re.compile(r"NOTICE TO (?:LICENSEE|USER)|NVIDIA_COPYRIGHT|LLVM|(?i:proprietary)")


def texts(sandbox: Sandbox, toolkit: Sequence[str] = ()) -> dict[str, str]:
    """Return the user's files by real path, as Latin-1, except copies of `toolkit` headers."""
    found = sandbox.snapshot.found.items()
    # NVRTC takes a byte order mark for a stray token.
    every = {p: f.data.decode("latin-1").removeprefix(BYTE_ORDER_MARK) for p, f in found if f.data}
    return {path: text for path, text in every.items() if not _is_copy(path, text, toolkit)}


def show(sandbox: Sandbox, changed: Mapping[str, str]) -> None:
    sandbox.substitute({path: text.encode("latin-1") for path, text in changed.items()})


def _is_copy(path: str, text: str, toolkit: Sequence[str]) -> bool:
    """Whether a file is really one of the toolkit's headers.

    The toolkit's own folder may be in `include`, or the project may vendor CCCL.
    """
    if not toolkit:
        return False
    if _CCCL.search(path) and re.search("NVIDIA|LLVM|generated|_CCCL_", text[:2000]):
        return True
    tails = ("/".join(path.split("/")[-count:]) for count in range(1, 5))
    paths = (os.path.join(folder, tail) for tail in tails for folder in toolkit)
    # A name is not enough: many a project has an mma.h of its own.
    return bool(_NOTICE.search(text[:1000])) and any(map(os.path.isfile, paths))
