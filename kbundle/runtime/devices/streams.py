"""Converts other libraries' streams to handles, without ever importing a framework."""

import operator
import sys
from typing import Any

from kbundle.model.errors import ArgumentError


def stream_handle(stream: Any) -> int:
    if type(stream) is int and 0 <= stream < 1 << 64:
        return stream
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        return int((protocol() if callable(protocol) else protocol)[1])
    for attribute in ("cuda_stream", "ptr"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if type(stream).__name__ in ("CUstream", "cudaStream_t"):
        return int(stream)
    if hasattr(stream, "__index__") and not isinstance(stream, int):
        return stream_handle(operator.index(stream))
    raise ArgumentError(
        f"stream={stream!r:.80} is not a stream.",
        "Pass a torch, CuPy or cuda.core stream, or a handle.",
    )


def torch_stream(ordinal: int) -> int:
    torch = sys.modules["torch"]
    # The public way builds a Stream object, which costs more than the rest of a launch.
    if raw := getattr(torch._C, "_cuda_getCurrentRawStream", None):
        return int(raw(ordinal))
    return int(torch.cuda.current_stream(ordinal).cuda_stream)


def streams_in_use(ordinal: int) -> list[int]:
    """Return the streams that this thread is known to use: the legacy one, and torch's current."""
    torch = sys.modules.get("torch")
    return [0, torch_stream(ordinal)] if torch and torch.cuda.is_initialized() else [0]
