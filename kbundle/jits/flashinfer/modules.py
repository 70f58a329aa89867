"""Ships the shared libraries that FlashInfer finds in `flashinfer-jit-cache`.

A module that neither the bundle nor the pack has is left to FlashInfer, which runs ninja for it.
"""

import json
import platform
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from kbundle.hooks.patching import patch, require
from kbundle.jits.flashinfer.files import place
from kbundle.jits.flashinfer.packs import release
from kbundle.model.builds import Artifact, Build
from kbundle.model.encoding import digest
from kbundle.providers.captured.answers import Answers, Mode


class _Copy(NamedTuple):
    """One build of a module. A pack may have one for each architecture."""

    provider: str
    path: Path
    architectures: frozenset[str] | None


def install(answers: Answers, folder: Path) -> None:
    require("flashinfer.jit.env:CompilationContext")
    env, supply = sys.modules["flashinfer.jit.env"], _Supply(answers, folder)
    package = Path(sys.modules["flashinfer"].__path__[0]).resolve()

    def copies(name: str, found: list[_Copy]) -> Sequence[_Copy]:
        """Return the copies to use. Modules in FlashInfer's own wheel are not shipped."""
        is_own = any(copy.path.resolve().is_relative_to(package) for copy in found)
        return found if is_own or answers.skips(f"flashinfer.{name}") else supply.get(name, found)

    if stock := getattr(env, "get_aot_artifacts", None):
        artifact = env.AOTArtifact

        def get_aot_artifacts(module_name: str) -> tuple[Any, ...]:
            found = [_Copy(a.provider_id, a.path, a.cuda_architectures) for a in stock(module_name)]
            return tuple(artifact(*copy) for copy in copies(module_name, found))

        patch(env, get_aot_artifacts=get_aot_artifacts)
    else:
        spec = sys.modules["flashinfer.jit.core"].JitSpec
        stock_path = spec.aot_path.fget

        def aot_path(self: Any) -> Any:
            found = [_Copy("", path, None)] if (path := stock_path(self)).exists() else []
            return next((copy.path for copy in copies(self.name, found)), path)

        patch(spec, aot_path=property(aot_path))


class _Supply:
    def __init__(self, answers: Answers, folder: Path) -> None:
        self._answers, self._folder = answers, folder
        self._known: dict[str, Sequence[_Copy]] = {}

    def get(self, name: str, found: list[_Copy]) -> Sequence[_Copy]:
        """Return the bundle's copies of a module, or else those that were `found` in the pack."""
        targets = sys.modules["flashinfer.jit.env"].CompilationContext().TARGET_CUDA_ARCHS
        inputs = {
            "the module": name,
            "the release of FlashInfer": release(),
            "the commit of FlashInfer": getattr(sys.modules["flashinfer"], "__git_version__", ""),
            "the targets": " ".join(sorted(f"sm_{major}{minor}" for major, minor in targets)),
            "the processor": platform.machine(),
        }
        build = Build.of("flashinfer", f"flashinfer.{name}", inputs)
        if build.key not in self._known:
            if not (whole := self._answers.shipped(build)) and found:
                self._answers.took(whole := _with_copies(build, found), f"the module {name}")
            is_shipped = whole and self._answers.mode is not Mode.OFF
            self._known[build.key] = self._placed(name, whole) if whole and is_shipped else found
        return self._known[build.key]

    def _placed(self, name: str, build: Build) -> list[_Copy]:
        libraries = (item for item in build.artifacts if item.kind == "library")
        copies, listed = [], json.loads(build.read("file"))
        for item, (provider, targets) in zip(libraries, listed, strict=True):
            # The folder is named by content, since a process of another release may have loaded a
            # file of the same name.
            path = self._folder / digest(item.sha256)[:16] / f"{name}.so"
            place(path, bytes(item.data))
            copies.append(_Copy(provider, path, None if targets is None else frozenset(targets)))
        return copies


def _with_copies(build: Build, copies: list[_Copy]) -> Build:
    listed = [[c.provider, c.architectures and sorted(c.architectures)] for c in copies]
    libraries = (Artifact.of("library", copy.path.read_bytes()) for copy in copies)
    artifacts = *libraries, Artifact.of("file", json.dumps(listed).encode())
    return replace(build, code=digest([item.sha256 for item in artifacts]), artifacts=artifacts)
