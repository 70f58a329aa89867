"""A recipe in its two stages: as parsed, and as completed from its kernels' sources."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from kbundle.model.captured import CaptureSettings
from kbundle.model.devices import Profile
from kbundle.model.encoding import digest
from kbundle.model.recipe.kernels import KernelSpec, KernelTable
from kbundle.model.recipe.program import Program
from kbundle.model.source_info import SourceInfo
from kbundle.model.targets import Target


@dataclass(frozen=True)
class Workload:
    name: str
    run: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    timeout: float | None = None
    zeros: bool = False
    """Whether reading a placeholder back gives zeros, instead of raising."""
    gpus: int = 1
    """How many of the device a dry run has."""
    from_command: bool = False
    """Whether it was given on the command line, and so runs in the current folder."""

    @property
    def definition(self) -> str:
        """A digest of the keys that bear on what it launches."""
        return digest([self.run, self.env, self.zeros, *[self.gpus] * (self.gpus > 1)])


@dataclass(frozen=True)
class RecipeBase:
    """All of a recipe but its kernels. This is the same at both stages."""

    path: Path
    name: str
    output: Path
    max_size: int | None
    targets: tuple[Target, ...]
    devices: tuple[Profile, ...]
    """The listed ones, and a typical one for each target that none of those would choose."""
    workloads: Mapping[str, Workload]
    capture: CaptureSettings | None

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def work_folder(self) -> Path:
        return self.folder / "kbundle-out"

    @property
    def build_path(self) -> Path:
        return self.work_folder / f"{self.name}.all.kbundle"

    @property
    def trace_folder(self) -> Path:
        return self.work_folder / "traces"

    @property
    def tuning_path(self) -> Path:
        return self.folder / "tuning.json"


@dataclass(frozen=True)
class Recipe(RecipeBase):
    """A recipe whose kernels are all known in full."""

    kernels: Mapping[str, KernelSpec]

    @property
    def programs(self) -> dict[str, Program]:
        return {name: spec.program for name, spec in self.kernels.items()}

    def retargeted(self, targets: tuple[Target, ...]) -> "Recipe":
        """The recipe for these targets instead. A kernel that lists its own keeps to those."""
        kernels = {}
        for name, spec in self.kernels.items():
            chosen = spec.language.real_targets(targets)
            if spec.own_targets:
                chosen = spec.language.narrowed(spec.rules.targets, targets)
            kernels[name] = replace(spec, rules=replace(spec.rules, targets=chosen))
        return replace(self, kernels=kernels, targets=targets)


@dataclass(frozen=True)
class ParsedRecipe(RecipeBase):
    """What the file alone says. A pattern's matches, say, are known only from the source."""

    self_contained: Mapping[str, KernelSpec]
    """The kernels whose tables say everything."""
    source_dependent: Mapping[str, KernelTable]
    """The tables that `complete` needs a `SourceInfo` for."""

    @property
    def programs(self) -> dict[str, Program]:
        known = {name: spec.program for name, spec in self.self_contained.items()}
        return known | {name: table.program for name, table in self.source_dependent.items()}

    @property
    def declares_kernels(self) -> bool:
        return bool(self.self_contained or self.source_dependent)

    def complete(self, source_info: Mapping[str, SourceInfo]) -> Recipe:
        """A table that `source_info` lacks is left out: the bundle that gave it is older.

        A kernel's own table takes precedence over a pattern that matches it.
        """
        kernels = dict(self.self_contained)
        matched_by: dict[str, str] = {}
        for name, table in self.source_dependent.items():
            if name not in source_info:
                continue
            for kernel, spec in table.complete(source_info[name]).items():
                if not table.lists_kernels:
                    kernels[kernel] = spec
                elif matched_by.setdefault(kernel, name) != name:
                    raise table.settings["entry"].error(
                        f"kernels.{matched_by[kernel]} also matches a kernel named {kernel}.",
                        "Narrow one of the patterns.",
                    )
                else:
                    kernels.setdefault(kernel, spec)
        shared = {item.name: getattr(self, item.name) for item in fields(RecipeBase)}
        return Recipe(**shared, kernels=kernels)
