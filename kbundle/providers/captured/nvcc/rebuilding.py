"""Builds what a miss log asks for, so that `prune` can add it with no workload."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kbundle.model.builds import DEVICE_KINDS, Build
from kbundle.model.captured import CaptureSettings
from kbundle.model.encoding import reading_record
from kbundle.model.errors import CompileError, RecordError
from kbundle.providers.captured.nvcc import questions
from kbundle.providers.captured.nvcc.recording import own_cpu_flags
from kbundle.providers.provider import Selection
from kbundle.toolkit.building import Builder, described
from kbundle.toolkit.finding import Tools, why_no_toolkit
from kbundle.toolkit.home import Home
from kbundle.toolkit.observing import Rejected
from kbundle.toolkit.portable import Portable
from kbundle.toolkit.uncapturable import Uncapturable

_FIX = "Remove that line."


def from_log(selection: Selection, settings: CaptureSettings) -> Iterator[Build]:
    wanted = [(p, r) for p, r in selection.requests if r.build and not settings.skips(r.kernel)]
    if not wanted:
        return
    if not (tools := Tools.find(os.environ)).nvcc:
        raise CompileError(f"{wanted[0][0]}: {wanted[0][1].kernel} needs nvcc.", why_no_toolkit())
    with tempfile.TemporaryDirectory(prefix="kbundle-") as scratch:
        (home := Path(scratch, "cuda")).mkdir()
        Home(tools, {}, {}).write(home, home)
        for place, line in wanted:
            with selection.line():
                try:
                    with reading_record(place, "request", _FIX):
                        folder = Path(tempfile.mkdtemp(dir=scratch))
                        request = Portable.from_json(line.build).request(
                            folder, str(home), os.environ
                        )
                    if not (settings.host_code or set(request.kinds) <= set(DEVICE_KINDS)):
                        raise Uncapturable(
                            "it is host code, and the recipe has no `host_code = true`"
                        )
                    if flag := next(own_cpu_flags(request), None):
                        raise Uncapturable(f"it is built with {flag}")
                    builder = Builder(request, str(home))
                    product = builder.cached() or builder.compile()
                except (Rejected, Uncapturable) as cause:
                    raise RecordError(
                        f"{place}: {line.kernel} cannot be built: {cause}\n", _FIX
                    ) from None
                yield replace(described(request, product), name=line.kernel)
    yield from map(questions.as_build, questions.usual(tools))
