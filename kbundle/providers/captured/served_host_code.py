"""Finds the builds of a served bundle that fit a request, or says which input differs."""

from collections import defaultdict
from functools import cached_property

from kbundle.bundle.reader import Bundle
from kbundle.model.builds import Build, from_nearest
from kbundle.model.devices import Profile
from kbundle.providers.captured.releases import other_release


class ServedHostCode:
    """An index of a bundle's builds. It reads no artifact: a caller needs consent for that."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle

    def alike(self, asked: Build) -> list[Build]:
        """Return the builds from the same inputs, on the same card, for a machine like this."""
        found = self._by_key.get((asked.tool, asked.key, asked.device), ()) if asked.key else ()
        return [build for build in found if build.environment == asked.environment]

    def launcher(self, jit: str, definitions: str) -> Build | None:
        """Return the host code that was compiled together with a kernel's cubin."""
        return next(iter(self.alike(Build(jit, "", definitions))), None)

    def prebuilt(self, asked: Build) -> Build | None:
        """Return the prebuilt file with this key. The caller must still test its `environment`."""
        return next(iter(self._by_key.get((asked.tool, asked.key, None), ())), None)

    def why_lacking(self, asked: Build) -> str:
        """Say why no build fits, in words that complete "NAME is traced, since ..."."""
        named = [b for b in self._bundle.builds if (b.tool, b.name) == (asked.tool, asked.name)]
        named = [self._bundle.with_inputs(build) for build in named if build.device]
        if any(build.artifacts and not build.inputs for build in named):
            return (
                f"{self._bundle.label} is from an earlier kbundle, whose keys could not prove its "
                "host code right. Run `kbundle ship` again"
            )
        if known := next((build.cause for build in (asked, *self.alike(asked)) if build.cause), ""):
            return known
        if not named:
            return "no workload made it"
        if release := other_release(self._bundle, asked.tool):
            return release
        comparable = (build.facts for build in named if build.key)
        return from_nearest(comparable, asked.facts) or named[0].cause or _OTHER_SIZES

    @cached_property
    def _by_key(self) -> dict[tuple[str, str, Profile | None], list[Build]]:
        index = defaultdict(list)
        for build in self._bundle.builds:
            index[build.tool, build.key, build.device].append(build)
        return index


_OTHER_SIZES = "the bundle has it only for other sizes"
