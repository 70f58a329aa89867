"""Says which file has each candidate of ready code. It runs in the main process."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from kbundle.compiler.index import DescribedSources, Index, Run
from kbundle.compiler.jobs import Outcome, Unit
from kbundle.compiler.ready.language import ReadyLanguage
from kbundle.compiler.ready.names import Match, Names
from kbundle.compiler.ready.pieces import Piece, read_pieces
from kbundle.compiler.sources import Sources
from kbundle.model.candidates import Value
from kbundle.model.encoding import digest
from kbundle.model.errors import RecipeError, listing
from kbundle.model.recipe import KernelSpec, KernelTable, ParsedRecipe, Program
from kbundle.model.recipe.settings import Setting
from kbundle.model.source_info import SourceInfo
from kbundle.model.targets import Target


class ReadyIndex(Index):
    def __init__(self, recipe: ParsedRecipe, sources: Sources, run: Run) -> None:
        super().__init__(recipe, sources, run)
        self._files = sources.ready
        self._pieces: dict[tuple[str, str], list[Piece]] = {}
        self._names: dict[tuple[str, str], Names] = {}
        self._machine_code: dict[Unit, Outcome] = {}

    @staticmethod
    def takes(program: Program) -> bool:
        return not Index.takes(program)

    def describe(self, described: DescribedSources) -> None:
        for name, table in self._tables.items():
            described.info[name] = self._describe(table, described.notes)

    def finished(self, unit: Unit) -> Outcome | None:
        return self._machine_code.get(unit)

    @staticmethod
    def inputs(sources: Sources, unit: Unit, outcome: Outcome) -> Iterator[str]:
        return iter(())

    @staticmethod
    def fingerprint(sources: Sources, path: str, specs: Sequence[KernelSpec]) -> str:
        """One for all the files of a source, which may be tens of thousands."""
        found = [sources.ready.digest(path, spec.rules.space) for spec in specs]
        return digest(found) if any(found) else ""

    def _describe(self, table: KernelTable, notes: list[str]) -> SourceInfo:
        """The table's kernels, and the targets that its files give each."""
        found: dict[str, set[Target]] = {}
        sources: dict[str, Names] = {}
        covered = set()
        for kernel, program, listed in self._wanted(table):
            names = sources[program.source] = self._names_in(table, program.source)
            if not (matches := names.find(program.entry)):
                raise _no_kernel(table.settings, program, names)
            usable = [match for match in matches if _gives(table, match.piece, [listed])]
            if match := _best(table, program, usable, listed):
                made = _language(table).made_for(match.piece.target, listed)
                found.setdefault(kernel, set()).update(filter(None, [made]))
                covered.add(listed)
        self._check_targets(table, sources, notes)
        if not found:
            raise table.settings["entry"].error(
                f"no kernel that this names has code for {listing(map(str, table.targets))}.",
                "Correct `entry`, `where` or `targets`.",
            )
        if bare := [str(target) for target in table.targets if target not in covered]:
            notes.append(f"kernels.{table.name} has no code for {listing(bare)}.")
        targets = {kernel: tuple(sorted(own)) for kernel, own in found.items()}
        [(usual, _)] = Counter(targets.values()).most_common(1)
        others = {kernel: own for kernel, own in targets.items() if own != usual}
        entries = tuple(targets) if table.lists_kernels else ()
        return SourceInfo(entries=entries, targets=usual, entry_targets=others)

    def place(
        self, spec: KernelSpec, params: Mapping[str, Value], target: Target
    ) -> tuple[Unit, str] | None:
        """A candidate's file, as a unit, and its symbol. None if no file is for that target."""
        table = self._tables[spec.table]
        program, _ = spec.language.bind(spec.program, params)
        matches = self._names_in(table, program.source).find(program.entry)
        usable = [m for m in matches if _language(table).serves(m.piece.target, target)]
        if not (match := _best(table, program, usable, target)):
            return None
        piece = match.piece
        own = replace(program, source=piece.path, entry="", function=str(piece.member))
        unit = Unit(own, {}, target)
        if piece.outcome:
            self._machine_code[unit] = piece.outcome
        return unit, match.symbol

    def _wanted(self, table: KernelTable) -> Iterator[tuple[str, Program, Target]]:
        """Each kernel's name, the programs of its candidates, and the listed targets of each."""
        program = table.program
        if table.lists_kernels:
            names = self._names_in(table, program.source)
            if not (entries := names.listed(program.entry)):
                raise _no_kernel(table.settings, program, names)
            for entry in entries:
                own = replace(program, entry=entry)
                yield from ((entry, own, target) for target in table.targets)
            return
        rules = table.complete(SourceInfo())[table.name].rules
        for target in table.targets:
            for combination in range(rules.params.size):
                for ordinal in rules.declared(combination, target):
                    own, _ = table.language.bind(program, rules.space.values(ordinal))
                    yield table.name, own, target

    def _names_in(self, table: KernelTable, source: str) -> Names:
        if (key := (table.language.name, source)) not in self._names:
            if not (paths := self._files.paths(source)):
                chosen = source != table.program.source
                raise table.settings["source"].error(
                    f"there is no file {source}. Paths start from the recipe's folder."
                    + (" If it is left out on purpose, rule it out with `where`." if chosen else "")
                )
            self._names[key] = Names(piece for path in paths for piece in self._read(table, path))
        return self._names[key]

    def _read(self, table: KernelTable, path: str) -> list[Piece]:
        if (key := (table.language.name, path)) not in self._pieces:
            read = partial(self._files.read, path)
            try:
                self._pieces[key] = read_pieces(path, read, table.language.suffixes)
            except ValueError as error:
                raise table.settings["source"].error(f"{path} {error}") from None
        return self._pieces[key]

    def _check_targets(
        self, table: KernelTable, sources: Mapping[str, Names], notes: list[str]
    ) -> None:
        """A glob may pass over files for other GPUs, so long as it finds some for these."""
        skipped: list[str] = []
        for source, names in sources.items():
            good = {piece.path for piece in names.pieces if _gives(table, piece, table.targets)}
            if not good:
                own = listing(map(str, sorted({piece.target for piece in names.pieces})))
                fix = "rule it out with `where`" if source != table.program.source else "remake it"
                raise table.settings["source"].error(
                    f"{source} is for {own}, and so for no listed target "
                    f"({listing(map(str, table.targets))}).",
                    f"Add that to `targets`, or {fix}.",
                )
            skipped += sorted({piece.path for piece in names.pieces} - good)
        if skipped:
            notes.append(
                f"kernels.{table.name} passes over what is for no listed target: "
                f"{listing(skipped, most=3)}."
            )


def _language(table: KernelTable) -> ReadyLanguage:
    assert isinstance(table.language, ReadyLanguage)
    return table.language


def _gives(table: KernelTable, piece: Piece, listed: Iterable[Target]) -> bool:
    return any(_language(table).made_for(piece.target, target) for target in listed)


def _best(
    table: KernelTable, program: Program, usable: Sequence[Match], target: Target
) -> Match | None:
    """The match that is for this very target, or else the nearest and most specific."""

    def rank(match: Match) -> tuple[bool, int, int]:
        own = match.piece.target
        return own == target, own.sm, ["", "f", "a"].index(own.suffix)

    if not usable:
        return None
    best = max(usable, key=rank)
    rivals = [match for match in usable if rank(match) == rank(best)]
    if len(paths := sorted({match.piece.path for match in rivals})) > 1:
        raise table.settings["source"].error(
            f"{listing(paths, most=3)} each have `{program.entry}` for {best.piece.target}.",
            'Narrow the glob, or tell them apart by a parameter, as in "gemm_{TILE}.cubin".',
        )
    if len(symbols := sorted({match.symbol for match in rivals})) > 1:
        raise table.settings["entry"].error(
            f"`{program.entry}` fits several kernels of {paths[0]}: {listing(symbols, most=4)}.",
            "Name one by its symbol.",
        )
    return best


def _no_kernel(table: Setting, program: Program, names: Names) -> RecipeError:
    return table["entry"].error(
        f"`{program.entry}` matches no kernel of {program.source}. "
        f"It has {listing(names.listed()) or 'none'}."
    )
