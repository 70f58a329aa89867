"""A recipe in its two stages: as parsed, and as completed from its kernels' sources."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from kbundle.model.captured import CaptureSettings
from kbundle.model.devices import Profile
from kbundle.model.encoding import digest
from kbundle.model.lazy import Lazy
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
    """How many GPUs a dry run has."""
    writes: tuple[str, ...] = ()
    """The paths at which a dry run's writes are kept, relative to the recipe's folder."""
    ready: str = ""
    """For a server, the URL that answers 200 once it can take requests."""
    drive: tuple[str, ...] = ()
    """The command that sends a server its requests."""
    tolerate: tuple[str, ...] = ()
    """Patterns for the names of the dry run's refusals that the program may catch."""
    from_command: bool = False
    """Whether it was given on the command line, and so runs in the current folder."""

    @property
    def definition(self) -> str:
        """A digest of the keys that affect what the workload launches."""
        # A key that is not set adds nothing, so a trace from before that key stays valid.
        gpus, drive = [self.gpus] * (self.gpus > 1), [self.drive] * bool(self.ready)
        return digest([self.run, self.env, self.zeros, *gpus, *drive])


@dataclass(frozen=True)
class RecipeBase:
    """All of a recipe but its kernels. This is the same at both stages."""

    path: Path
    name: str
    output: Path
    max_size: int | None
    targets: tuple[Target, ...]
    devices: tuple[Profile, ...]
    """The listed devices, and a typical device for each target that none of them would choose."""
    workloads: Mapping[str, Workload]
    capture: CaptureSettings | None
    miss_logs: tuple[str, ...]
    """The paths and glob patterns of miss logs, relative to the recipe's folder."""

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
    """Every kernel, by name. A pattern may match tens of thousands, so each is made on demand."""
    tables: Mapping[str, KernelSpec]
    """Each table's kernel, or what the matches of its pattern have in common."""
    matches: Mapping[str, Sequence[str]]
    """For each table with a pattern, its kernels."""

    @property
    def programs(self) -> dict[str, Program]:
        return {name: spec.program for name, spec in self.tables.items()}

    def having(self, test: Callable[[KernelSpec], object]) -> dict[str, KernelSpec]:
        """The kernels of the tables that pass a test."""
        tables = (table for table, spec in self.tables.items() if test(spec))
        return {name: self.kernels[name] for t in tables for name in self.matches.get(t, [t])}

    @property
    def named(self) -> list[str]:
        """The kernels that have a table of their own."""
        return [table for table in self.tables if table not in self.matches]

    def retargeted(self, targets: tuple[Target, ...]) -> "Recipe":
        """Return the recipe for other targets. A kernel with its own `targets` gains no others."""
        kernels = {}
        for name, spec in self.kernels.items():
            chosen = spec.language.real_targets(targets)
            if spec.own_targets:
                chosen = spec.language.narrowed(spec.rules.targets, targets)
            kernels[name] = replace(spec, rules=replace(spec.rules, targets=chosen))
        return replace(self, kernels=kernels, targets=targets)


@dataclass(frozen=True)
class ParsedRecipe(RecipeBase):
    """A recipe as its file gives it, without what only sources tell, such as pattern matches."""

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
        """Return the recipe with every kernel known in full.

        A table that `source_info` lacks is left out, since that information came from a bundle
        that is older than the table. A kernel's own table takes precedence over a pattern.
        """
        tables = dict(self.self_contained)
        owners = {name: name for name in tables}
        matched_by: dict[str, str] = {}
        patterns = []
        for name, table in self.source_dependent.items():
            if name not in source_info:
                continue
            tables[name] = table.complete(source_info[name])
            if not table.lists_kernels:
                owners[name] = name
                continue
            patterns.append(name)
            found = dict.fromkeys(source_info[name].entries, name)
            if kernel := min(matched_by.keys() & found.keys(), default=None):
                raise table.settings["entry"].error(
                    f"kernels.{matched_by[kernel]} also matches a kernel named {kernel}.",
                    "Narrow one of the patterns.",
                )
            matched_by |= found
            owners |= found
        named = {name: name for name in tables if name not in patterns}
        owners |= named
        matches = {t: [k for k in source_info[t].entries if k not in named] for t in patterns}

        def spec(kernel: str) -> KernelSpec:
            if (owner := owners[kernel]) not in matches:
                return tables[owner]
            return tables[owner].match(kernel, source_info[owner].entry_targets.get(kernel))

        shared = {item.name: getattr(self, item.name) for item in fields(RecipeBase)}
        return Recipe(**shared, kernels=Lazy(owners, spec), tables=tables, matches=matches)
