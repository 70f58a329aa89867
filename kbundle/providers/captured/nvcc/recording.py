"""The stand-ins in a replay: they build with the real tools, and journal each product."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from kbundle.model.builds import Build
from kbundle.model.captured import CaptureSettings
from kbundle.providers.captured.nvcc import questions, scouting
from kbundle.providers.captured.nvcc.answering import Answerer, makes_host_code
from kbundle.recording.journal import Journal, entry
from kbundle.toolkit.building import TOOL, Builder, asked_by, described
from kbundle.toolkit.observing import Rejected
from kbundle.toolkit.request import Request
from kbundle.toolkit.stand_in import Call
from kbundle.toolkit.uncapturable import Uncapturable

_OWN_CPU = re.compile(r"-m(arch|cpu)=native\b")
_NO_HOST_CODE = "it is host code that nvcc builds. To ship it, add `host_code = true` to [capture]."


class Recorder(Answerer):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._scratch = Path(self.settings["scratch"])
        self._journal = Journal(self._scratch)
        self._capture = CaptureSettings.from_json(self.settings["capture"])

    def question(self) -> None:
        answer = questions.ask(self.call.tool, self.call.script, self.call.arguments)
        self._journal.add_build(questions.as_build(answer))
        os.write(1, os.fsencode(answer.output))
        os.write(2, os.fsencode(answer.errors))
        sys.exit(answer.status)

    def build(self, request: Request) -> None:
        asked = asked_by(request)
        if self._capture.skips(asked.name):
            self._journal.add(entry("skipped", kernel=asked.name))
            self.run_real()
        builder = Builder(request, self.call.home)
        if not (product := builder.cached()):
            if self.settings["scouts"] and scouting.defer(request, self._scratch, self.call.home):
                self._journal.add(entry("provisional"))
                self._journal.add(entry("compiled", key=request.key))
                return
            try:
                product = builder.compile()
            except Uncapturable as doubt:
                self._fail(asked, str(doubt))
                return
            except Rejected as rejection:
                self._fail(asked, f"one of its builds fails: {rejection}")
                raise
            self._journal.add(entry("compiled", key=request.key))
        self.call.serve(request, product)
        if makes_host_code(request) and not self._capture.host_code:
            self._journal.add(entry("left", kernel=asked.name, cause=_NO_HOST_CODE))
            self._journal.add(entry("named", digests=product.digests()))
        elif flag := next(own_cpu_flags(request), None):
            cause = f"it is built with {flag}, so it may crash on any other CPU than this one."
            place = {"file": [*request.sources, request.folder][0], "line": 1}
            self._journal.add(entry("uncaptured", kernel=asked.name, cause=cause, **place))
        else:
            self._journal.add_build(described(request, product))

    def leave(self, name: str, cause: str) -> None:
        is_skipped = self._capture.skips(name)
        self._journal.add(
            entry("skipped" if is_skipped else "left", kernel=name, cause=f"{cause}.")
        )

    def _fail(self, asked: Build, cause: str) -> None:
        """Production then leaves it to the real tools, and counts no miss."""
        self.leave(asked.name, cause)
        self._journal.add_build(
            Build(TOOL, asked.name, asked.key, cause="it could not be captured")
        )


def own_cpu_flags(request: Request) -> Iterator[str]:
    words = [*request.flags, *request.variables.values()] if makes_host_code(request) else []
    return (match[0] for match in map(_OWN_CPU.search, words) if match)


def answer(call: Call) -> None:
    Recorder(call).answer()
