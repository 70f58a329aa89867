"""Makes an entry of torch's caches fit to ship, without what only describes the program's files."""

import io
import pickle
import re
from typing import Any

from torch._inductor.codecache import code_hash
from torch._inductor.output_code import CompiledFxGraph

_STRING_OR_COMMENT = re.compile(
    r"""('''.*?'''|\"\"\".*?\"\"\"|'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*")|[ ]*#[^\n]*""", re.S
)
_TRACEBACK = re.compile(r'File "[^"\n]+", line \d+|File: \S+:\d+')


def cleaned(entry: Any) -> tuple[bytes, list[str]]:
    """Return the pickle to ship, and the generated code that is in it. This changes `entry`."""
    (pickler := _Cleaner(stream := io.BytesIO())).dump(entry)
    return stream.getvalue(), pickler.sources


class _Cleaner(pickle._Pickler):
    """Drops comments, tracebacks and logs. Only the Python pickler lets a string be replaced."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.sources: list[str] = []

    def save(self, value: Any, *rest: Any) -> None:
        if type(value) is CompiledFxGraph and id(value) not in self.memo:  # type: ignore[attr-defined]
            value.source_code = _STRING_OR_COMMENT.sub(_without_comment, value.source_code)
            value.cache_key, value.cache_linemap = code_hash(value.source_code), None
            self.sources.append(value.source_code)
        elif type(value) is str and value not in self.sources and _TRACEBACK.search(value):
            value = ""
        elif type(value) is dict:
            value |= {name: "" for name, text in value.items() if _is_for_logs(name, text)}
            if "_hash" in value:
                value["_hash"] = None
            if "fx_graph_cache_info" in value:
                value["fx_graph_cache_info"] = value["fx_graph_cache_info"][0], []
            if "_fx_graph_cache_debug_lines" in value:
                value["_fx_graph_cache_debug_lines"] = []
        super().save(value, *rest)  # type: ignore[misc]


def _without_comment(found: re.Match[str]) -> str:
    return found[1] or ""


def _is_for_logs(name: object, text: object) -> bool:
    return isinstance(name, str) and name.endswith("_str") and isinstance(text, str)
