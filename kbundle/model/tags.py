"""How a record of any file says which JIT it is of. Those of declared kernels are of none."""

from typing import Any

from kbundle.model.encoding import typed
from kbundle.model.targets import Target

UNNAMED_JIT = "triton"
"""A captured kernel's record that names no JIT is of this one, and has its device's own target."""
NEWEST_VERSION = 4
"""The format version that every file is written with. Readers take any up to this one."""


def tag_to_json(jit: str | None, target: Target) -> dict[str, str]:
    return {"jit": jit, "target": str(target)} if jit and jit != UNNAMED_JIT else {}


def tag_from_json(data: Any, sm: int) -> tuple[str, Target]:
    """Of a captured kernel's record, which is for this capability."""
    if "jit" not in data:
        return UNNAMED_JIT, Target.native(sm)
    return typed(data["jit"], str), Target.parse(data["target"])
