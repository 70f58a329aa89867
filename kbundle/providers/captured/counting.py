"""Under `kbundle run --stats`, the server also counts and times its answers."""

from collections.abc import Sequence

from kbundle.hooks.table import owner_of
from kbundle.model.builds import Build
from kbundle.model.errors import Error
from kbundle.providers.captured.answers import Code, Compilation, has_kernels
from kbundle.providers.captured.served_bundle import ServedBundle
from kbundle.providers.captured.serving import Server
from kbundle.system import tally


class CountingServer(Server):
    def __init__(self, bundles: list[ServedBundle]) -> None:
        super().__init__(bundles)
        self._counted: set[str] = set()

    def code(self, compilation: Compilation) -> Code | None:
        wanted = compilation.wanted
        with tally.Timed(jit := owner_of(wanted.jit, wanted.kernel), "serving"):
            code = super().code(compilation)
        if code and code.choice:
            self._count_once(jit, "hit" if code.choice.exact else "inexact", wanted.code_key)
        return code

    def get(self, build: Build) -> Sequence[Build]:
        with tally.Timed(build.tool, "serving"):
            return super().get(build)

    def put(self, build: Build) -> None:
        tally.count(build.tool, "traced")
        super().put(build)

    def shipped(self, build: Build) -> Build | None:
        with tally.Timed(build.tool, "serving"):
            found = super().shipped(build)
        if found and has_kernels(found):
            self._count_once(build.tool, "hit", build.key)
        return found

    def _missed(
        self, bundle: ServedBundle, jit: str, kernel: str, error: Error, *instead: str
    ) -> None:
        tally.count(owner_of(jit, kernel), "miss")
        super()._missed(bundle, jit, kernel, error, *instead)

    def _count_once(self, jit: str, event: str, key: str) -> None:
        """An autotuner may ask for a kernel's code several times."""
        if key not in self._counted:
            self._counted.add(key)
            tally.count(jit, event)
