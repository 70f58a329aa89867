"""The small interface behind which each language sits, and how one is found."""

import hashlib
import importlib
from functools import cache
from pathlib import Path
from typing import Protocol, cast

from kbundle.compiler.jobs import Job, Outcome, Toolchain
from kbundle.compiler.sandbox import Sandbox
from kbundle.model.recipe import Program

ABSENT = "absent"


class Backend(Protocol):
    """A module of this package, named as the recipe's `language` is."""

    def toolchain(self, program: Program) -> Toolchain:
        """The tools that `program` goes to first. Raises CompileError if there are none.

        This runs in the main process on every build, so it must be quick.
        """

    def version(self, tool: str) -> str:
        """The version here of a tool that an outcome names, or ABSENT."""

    def run(self, job: Job, sandbox: Sandbox) -> Outcome:
        """Compile or survey, in a worker process.

        Bad code is an outcome. A `kbundle.Error` ends the build, and anything else is a crash.
        """


def backend(language: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__package__}.{language}"))


def is_current(language: str, toolchain: Toolchain) -> bool:
    return all(backend(language).version(tool) == found for tool, found in toolchain.items())


@cache
def revision() -> str:
    """A digest of this package, whose generated code and stand-in headers shape the output."""
    here = Path(__file__).parent
    files = sorted(path for path in here.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]
