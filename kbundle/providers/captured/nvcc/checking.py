"""The stand-ins under `kbundle check`: they report what production would meet, and go on."""

import os
from pathlib import Path
from typing import NoReturn

from kbundle.bundle.reader import Bundle
from kbundle.model.builds import Build
from kbundle.model.errors import Error
from kbundle.providers.captured.nvcc import explaining, stocking
from kbundle.providers.captured.nvcc.serving import Server
from kbundle.providers.captured.options import ServeOptions
from kbundle.recording.journal import Journal, entry
from kbundle.system.frames import shorten
from kbundle.toolkit.building import name_of
from kbundle.toolkit.request import Request
from kbundle.toolkit.stand_in import Call


class Checker(Server):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._journal = Journal(Path(self.settings["scratch"]))

    def run_real(self) -> NoReturn:
        if hidden := self.settings["hidden"]:
            os.execv(stub := f"{hidden}/{self.call.tool}", [stub])
        super().run_real()

    def left(self, request: Request) -> None:
        capture = Bundle(self.settings["served"][0][0]).capture
        if capture and capture.skips(name := name_of(request)):
            self._journal.add(entry("skipped", kernel=name))
            self.run_real()
        if self.settings["hidden"]:
            self.run_real()
        self.make(request)

    def miss(
        self,
        options: ServeOptions,
        bundle: Bundle | None,
        error: Error,
        asked: Build,
        request: Request,
    ) -> None:
        """Without consent, a library that production would take from the bundle is built here."""
        same = explaining.matching(bundle, request, self.call.shelf.states) if bundle else {}
        trusted = stocking.servable(options._replace(host_code=True), bundle) if bundle else ()
        if not explaining.fitting(trusted, request, same):
            file = shorten([*request.sources, request.folder][0], Path(self.settings["root"]))
            about = {
                "device": self.settings["device"],
                "kernel": asked.name,
                "file": file,
                "line": 1,
            }
            finding = about | {"message": str(error), "cause": error.cause}
            self._journal.add(entry("miss", finding=finding))
        elif not self.settings["tools"]["nvcc"]:
            refusal = Error(error.cause, "Pass --host-code to check it, or install nvcc.")
            self._journal.add(entry("hint", text=str(refusal), signs=""))
            raise refusal
        self.make(request)


def answer(call: Call) -> None:
    Checker(call).answer()
