"""What every stand-in does with a call that is no hit, whether it records, checks or serves."""

import os
import re
import sys
from abc import ABC, abstractmethod
from typing import NoReturn

from kbundle.model.builds import DEVICE_KINDS
from kbundle.model.errors import Error
from kbundle.system import parenting, tally
from kbundle.system.stand_ins import REAL_TOOLS
from kbundle.toolkit.building import PREFIX, TOOL, Builder
from kbundle.toolkit.observing import Rejected
from kbundle.toolkit.request import Request
from kbundle.toolkit.shelf import Product
from kbundle.toolkit.stand_in import Call
from kbundle.toolkit.uncapturable import Uncapturable

_NATIVE = re.compile(r"(^|\s)(-arch|--gpu-architecture)[= ]native\b")


class Answerer(ABC):
    def __init__(self, call: Call) -> None:
        self.call, self.settings = call, call.settings

    def answer(self) -> None:
        try:
            if request := self.call.request():
                self.build(self._for_this_gpu(request))
            else:
                self.question()
        except Uncapturable as cause:
            self.leave(self._place(), str(cause))
            self.run_real()
        except Rejected as rejection:
            os.write(2, rejection.log)
            sys.exit(rejection.status)
        except Error as error:
            sys.exit(f"kbundle: {error}")

    @abstractmethod
    def build(self, request: Request) -> None:
        """Leave the request's outputs where it wants them, or do not return."""

    def question(self) -> None:
        self.run_real()

    def leave(self, name: str, cause: str) -> None:
        """It is told of a build that no bundle can have."""
        return

    def run_real(self) -> NoReturn:
        """Become the real tool."""
        command, variables = (
            [self.call.script, *self.call.arguments],
            os.environ | {REAL_TOOLS: "1"},
        )
        if not tally.is_on():
            os.execve(command[0], command, variables)
        with tally.Timed(TOOL, "compiling"):
            status = parenting.run_to_end(command, variables)
        parenting.exit_with(status)

    def make(self, request: Request) -> Product:
        """Through kbundle's cache. Raises Rejected or Uncapturable."""
        builder = Builder(request, self.call.home)
        self.call.serve(request, product := builder.cached() or builder.compile())
        return product

    def _place(self) -> str:
        """A name for a call that cannot be described: its first file, or else its folder."""
        files = (word for word in self.call.arguments if word.endswith(".cu"))
        return PREFIX + os.path.basename(next(files, os.getcwd())).removesuffix(".cu")

    def _for_this_gpu(self, request: Request) -> Request:
        """nvcc would ask the driver what `native` is, and in a dry run would fall back silently."""
        if any(_NATIVE.search(value) for value in request.variables.values()):
            raise Uncapturable("a variable asks for `-arch=native`")
        if not _NATIVE.search(" ".join(request.flags)):
            return request
        if not (sm := self.settings.get("sm")):
            from kbundle.runtime.devices import driver

            if len(found := {gpu.profile.sm for gpu in driver.gpus()}) != 1:
                raise Uncapturable("it asks for `-arch=native` on GPUs of several kinds")
            (sm,) = found
        native = re.compile(r"(?:(?<=^)|(?<=^-arch=)|(?<=^--gpu-architecture=))native$")
        return request.changed(lambda word: native.sub(f"sm_{sm}", word))


def makes_host_code(request: Request) -> bool:
    return not set(request.kinds).issubset(DEVICE_KINDS)
