"""The stand-ins in production, for a call that the shelf lacks: they unpack it, or it is a miss."""

import os
import re
import sys
from contextlib import suppress
from typing import NoReturn

from kbundle.bundle.reader import Bundle
from kbundle.model import requests
from kbundle.model.builds import Build
from kbundle.model.devices import typical_device
from kbundle.model.errors import BundleError, Error
from kbundle.model.warning import warning
from kbundle.providers.captured.nvcc import explaining, stocking
from kbundle.providers.captured.nvcc.answering import Answerer, makes_host_code
from kbundle.providers.captured.options import ServeOptions
from kbundle.recording.misses import MissLog
from kbundle.system import tally
from kbundle.toolkit.building import TOOL, asked_by, product_of
from kbundle.toolkit.portable import Portable
from kbundle.toolkit.request import Request
from kbundle.toolkit.stand_in import Call

PROGRAM = "KBUNDLE_PROGRAM"
"""The ID of the served process, whose standard error gets the warnings."""


class Server(Answerer):
    def build(self, request: Request) -> None:
        asked, states = asked_by(request), self.call.shelf.states
        served = (ServeOptions(*fields) for fields in self.settings["served"])
        blamed: tuple[ServeOptions, Bundle | None, Error] | None = None
        is_left = False
        for options in (options for options in served if options.covers(asked.name)):
            try:
                if not isinstance(bundle := options.open(is_here=False), Bundle):
                    raise bundle
                if self._serves(options, bundle, request):
                    return
                is_left |= _leaves(bundle, asked, request)
                if not blamed or any(build.name == asked.name for build in bundle.builds):
                    blamed = options, bundle, explaining.why_missed(bundle, asked, request, states)
            except BundleError as error:
                blamed = options, None, error
        if blamed and not is_left:
            self.miss(*blamed, asked, request)
        else:
            self.left(request)

    def left(self, request: Request) -> None:
        """No bundle is meant to have this build."""
        self.run_real()

    def miss(
        self,
        options: ServeOptions,
        bundle: Bundle | None,
        error: Error,
        asked: Build,
        request: Request,
    ) -> None:
        if bundle and (log := MissLog.if_wanted(bundle.name)):
            line = Portable.of(request).to_json()
            sm = re.search(r"\d+", asked.inputs.get("the target", ""))
            device = typical_device(int(sm[0]) if sm else 75)
            log.missed(requests.Request(asked.name, device, build=line), error)
        tally.count(TOOL, "miss")
        if options.on_miss == "error":
            _fail(f"kbundle: {error}")
        _warn("kbundle: " + warning("kernel-compiled", f"nvcc compiles instead. {error}"))
        self.run_real()

    def _serves(self, options: ServeOptions, bundle: Bundle, request: Request) -> bool:
        same = explaining.matching(bundle, request, self.call.shelf.states)
        self.call.shelf.states.save()
        if build := explaining.fitting(stocking.servable(options, bundle), request, same):
            self.call.serve(request, product := product_of(build))
            self.call.shelf.put(build.key, product)
        return build is not None


def _leaves(bundle: Bundle, asked: Build, request: Request) -> bool:
    """Whether shipping said that production would build this itself."""
    assert bundle.capture is not None
    if bundle.capture.skips(asked.name) or (
        makes_host_code(request) and not bundle.capture.host_code
    ):
        return True
    return any((b.tool, b.key) == (TOOL, asked.key) and b.cause for b in bundle.builds)


def _warn(text: str) -> None:
    """A library shows what its compiler wrote only if that failed, so the program is told too."""
    line = os.fsencode(f"{text}\n")
    os.write(2, line)
    with suppress(OSError, KeyError):
        path = f"/proc/{os.environ[PROGRAM]}/fd/2"
        if not os.path.samestat(os.stat(path), os.fstat(2)):
            os.write(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY), line)


def _fail(text: str) -> NoReturn:
    _warn(text)
    sys.exit(1)


def answer(call: Call) -> None:
    Server(call).answer()
