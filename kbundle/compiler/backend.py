"""The interface behind which each language sits."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from kbundle.compiler.jobs import Job, Outcome, Toolchain
from kbundle.compiler.revision import revision
from kbundle.compiler.sandbox import Sandbox
from kbundle.compiler.source_files import SourceFiles
from kbundle.model.recipe import Language, Program


class Backend(Language, ABC):
    """A language, with the means to find its files and compile them.

    Reading a recipe imports its languages' modules, so they import their compilers only in `run`.
    """

    tools: tuple[str, ...] = ()
    """Those whose versions `kbundle doctor` lists."""

    def revision(self) -> str:
        """A digest of the code of kbundle's that shapes its outcomes."""
        return revision()

    def roots(self, program: Program, files: SourceFiles) -> list[str] | None:
        """The files that `source` stands for. None if there is no such source."""
        return [program.source] if files.exists(program.source) else None

    def scan(self, program: Program, path: str, files: SourceFiles) -> Iterable[str]:
        """Paths that compiling a file is likely to try. One that is left out costs a rerun."""
        return ()

    def locate(self, path: str) -> str | None:
        """Where this machine has a path that starts with one of the language's `<root>`s."""
        return None

    def translates(self, program: Program) -> bool:
        """Whether it takes jobs that `translate`, and jobs that are `translated`."""
        return False

    @abstractmethod
    def toolchain(self, program: Program) -> Toolchain:
        """The tools that `program` goes to first. Raises CompileError if there are none.

        This runs in the main process on every build, so it must be quick.
        """

    @abstractmethod
    def version(self, tool: str) -> str:
        """The version on this machine of a tool that an outcome names, or ABSENT."""

    def warm_up(self) -> None:
        """Load, in a worker with nothing to do yet, what its first job would have to."""

    @abstractmethod
    def run(self, job: Job, sandbox: Sandbox) -> Outcome:
        """Compile the job's entries or describe its source, in a worker process.

        Bad code is an outcome. A `kbundle.Error` ends the build, and anything else is a crash.
        """
