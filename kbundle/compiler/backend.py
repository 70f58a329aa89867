"""Defines the interface that each compiled language implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from kbundle.compiler.jobs import Job, Outcome, Toolchain
from kbundle.compiler.revision import revision
from kbundle.compiler.sandbox import Sandbox
from kbundle.compiler.source_files import SourceFiles
from kbundle.model.recipe import Language, Program


class Backend(Language, ABC):
    """A language that can find a program's files and compile them.

    Reading a recipe imports the modules of its languages, so a back end imports its compiler only
    inside `run`.
    """

    tools: tuple[str, ...] = ()
    """The tools whose versions `kbundle doctor` lists."""

    def revision(self) -> str:
        """Return a digest of the kbundle code that affects this back end's outcomes."""
        return revision()

    def roots(self, program: Program, files: SourceFiles) -> list[str] | None:
        """Return the files that the program's `source` names, or None if it does not exist."""
        return [program.source] if files.exists(program.source) else None

    def scan(self, program: Program, path: str, files: SourceFiles) -> Iterable[str]:
        """Guess which paths the compiler will try when it reads the file at `path`.

        A missed path costs a second run of the job, and never a wrong result.
        """
        return ()

    def locate(self, path: str) -> str | None:
        """Return this machine's location of a path that starts with a label such as `<nvcc>`."""
        return None

    def translates(self, program: Program) -> bool:
        """Whether the back end accepts jobs with `translate` or `translated` set."""
        return False

    @abstractmethod
    def toolchain(self, program: Program) -> Toolchain:
        """Return the tools that `program` is tried with first. Raises CompileError if absent.

        This runs in the main process on every build, so it must be quick.
        """

    @abstractmethod
    def version(self, tool: str) -> str:
        """Return this machine's version of a tool that an outcome names, or ABSENT."""

    def warm_up(self) -> None:
        """Load the compiler in an idle worker, so that its first job starts sooner."""

    @abstractmethod
    def run(self, job: Job, sandbox: Sandbox) -> Outcome:
        """Compile the job's entries or describe its source, in a worker process.

        An error in the user's code is returned in the outcome. Raising a `kbundle.Error` ends the
        build, and any other exception counts as a crash.
        """
