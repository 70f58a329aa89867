"""The tag that says which JIT a record in a file belongs to. Declared kernels have no tag."""

from typing import Any

from kbundle.model.encoding import typed
from kbundle.model.targets import Target

UNNAMED_JIT = "triton"
"""The JIT of a captured kernel's record that names none. Its target is the device's native one."""
NEWEST_VERSION = 4
"""The format version that every file is written with. Readers take any up to this one."""


def tag_to_json(jit: str | None, target: Target) -> dict[str, str]:
    return {"jit": jit, "target": str(target)} if jit and jit != UNNAMED_JIT else {}


def tag_from_json(data: Any, sm: int) -> tuple[str, Target]:
    """Return the JIT and target of a captured kernel's record, which is for capability `sm`."""
    if "jit" not in data:
        return UNNAMED_JIT, Target.native(sm)
    return typed(data["jit"], str), Target.parse(data["target"])
