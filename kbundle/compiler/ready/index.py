"""Finds the file that has each candidate of ready code. This runs in the main process."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from kbundle.compiler.cuda.signatures import plain_name
from kbundle.compiler.index import PATH_FIX, DescribedSources, Index, Run
from kbundle.compiler.jobs import Outcome, Unit
from kbundle.compiler.ready.language import ReadyLanguage
from kbundle.compiler.ready.names import Match, Names
from kbundle.compiler.ready.pieces import Piece, UnreadableFileError, outcome_of
from kbundle.compiler.ready.sameness import comparison_key
from kbundle.compiler.ready.scanning import scan
from kbundle.compiler.sources import Sources
from kbundle.model.candidates import Value
from kbundle.model.encoding import digest
from kbundle.model.errors import RecipeError, listing, shortened
from kbundle.model.recipe import KernelSpec, KernelTable, ParsedRecipe, Program
from kbundle.model.recipe.settings import Setting
from kbundle.model.source_info import SourceInfo
from kbundle.model.targets import Target
from kbundle.model.warning import warning


class _Choice(NamedTuple):
    match: Match
    refusal: RecipeError | None
    """Why the match cannot be used. It is kept here when the rest of the table can still build."""


class ReadyIndex(Index):
    def __init__(self, recipe: ParsedRecipe, sources: Sources, run: Run) -> None:
        super().__init__(recipe, sources, run)
        self._files = sources.ready
        self._names: dict[tuple[str, str], Names] = {}
        self._machine_code: dict[Unit, Outcome] = {}
        self._outcomes: dict[tuple[str, int], Outcome] = {}
        self._conflicts: dict[tuple[Match, ...], RecipeError | None] = {}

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
        """Return one digest for all the files of a source, which may be tens of thousands."""
        found = [sources.ready.digest(path, spec.rules.space) for spec in specs]
        return digest(found) if any(found) else ""

    def _describe(self, table: KernelTable, notes: list[str]) -> SourceInfo:
        """List the table's kernels, and the targets that its files have for each kernel."""
        found: dict[str, set[Target]] = {}
        sources: dict[str, Names] = {}
        covered, refusals = set(), []
        for kernel, program, listed in self._wanted(table):
            if (names := sources.get(program.source)) is None:
                names = sources[program.source] = self._names_in(table, program.source)
                _check_flaws(table, names.pieces)
            if not (matches := names.find(program.entry)):
                raise _no_kernel(table.settings, program, names)
            usable = [match for match in matches if _covers(table, match.piece, [listed])]
            if choice := self._best(table, program, usable, listed):
                refusals.append(choice.refusal)
                made = _language(table).made_for(_target(choice.match.piece), listed)
                found.setdefault(kernel, set()).update(filter(None, [made]))
                covered.add(listed)
        self._check_targets(table, sources, notes)
        if not found:
            raise table.settings["entry"].error(
                f"no kernel that this names has code for {listing(map(str, table.targets))}.",
                "Correct `entry`, `where` or `targets`.",
            )
        if refusals[0] and all(refusals):
            raise refusals[0]
        if bare := [str(target) for target in table.targets if target not in covered]:
            text = f"kernels.{table.name} has no code for {listing(bare)}."
            notes.append(warning("target-without-code", text))
        targets = {kernel: tuple(sorted(own)) for kernel, own in found.items()}
        [(usual, _)] = Counter(targets.values()).most_common(1)
        others = {kernel: own for kernel, own in targets.items() if own != usual}
        entries = tuple(targets) if table.lists_kernels else ()
        return SourceInfo(entries=entries, targets=usual, entry_targets=others)

    def place(
        self, spec: KernelSpec, params: Mapping[str, Value], target: Target
    ) -> tuple[Unit, str] | None:
        """Return a candidate's file, as a unit, and its symbol, or None if no file fits."""
        table = self._tables[spec.table]
        program, _ = spec.language.bind(spec.program, params)
        matches = self._names_in(table, program.source).find(program.entry)
        usable = [m for m in matches if _language(table).serves(_target(m.piece), target)]
        if not (choice := self._best(table, program, usable, target)):
            return None
        piece, symbol = choice.match
        own = replace(program, source=piece.path, entry="", function=str(piece.member))
        if choice.refusal:
            # The refused kernel gets its own unit, so the rest of its file stays usable.
            unit = Unit(replace(own, function=f"{piece.member}:{symbol}"), {}, target)
            reason = str(choice.refusal).removeprefix(f"{table.settings.file}: ")
            self._machine_code[unit] = Outcome({}, rejected={symbol: reason})
            return unit, symbol
        unit = Unit(own, {}, target)
        if piece.size:
            if (key := (piece.path, piece.member)) not in self._outcomes:
                self._outcomes[key] = outcome_of(piece, partial(self._files.read, piece.path))
            self._machine_code[unit] = self._outcomes[key]
        return unit, symbol

    def _wanted(self, table: KernelTable) -> Iterator[tuple[str, Program, Target]]:
        """Yield the kernel's name, the program and the target of each of the table's candidates."""
        program = table.program
        if table.lists_kernels:
            names = self._names_in(table, program.source)
            if not (entries := names.listed(program.entry)):
                raise _no_kernel(table.settings, program, names)
            for entry in entries:
                own = replace(program, entry=entry)
                yield from ((entry, own, target) for target in table.targets)
            return
        rules = table.complete(SourceInfo()).rules
        for target in table.targets:
            for combination in range(rules.params.size):
                for ordinal in rules.declared(combination, target):
                    own, _ = table.language.bind(program, rules.space.values(ordinal))
                    yield table.name, own, target

    def _names_in(self, table: KernelTable, source: str) -> Names:
        if (key := (table.language.name, source)) not in self._names:
            if not self._files.paths(source):
                fix = PATH_FIX
                if source != table.program.source:
                    fix += " If the file is left out on purpose, rule it out with `where`."
                raise table.settings["source"].error(f"there is no file {shortened(source)}.", fix)
            try:
                self._names[key] = Names(scan(self._files, source, table.language.suffixes))
            except UnreadableFileError as error:
                raise table.settings["source"].error(error.cause, error.fix) from None
        return self._names[key]

    def _best(
        self, table: KernelTable, program: Program, usable: Sequence[Match], target: Target
    ) -> _Choice | None:
        """Choose the match for exactly this target, or else the nearest and most specific match.

        Among a library's thousands of kernels, some are unusable. A pattern over several files
        skips those kernels, as a build skips the candidates that a compiler rejects.
        """

        def rank(match: Match) -> tuple[bool, int, int]:
            own = _target(match.piece)
            return own == target, own.sm, ["", "f", "a"].index(own.suffix)

        if not usable:
            return None
        best = max(usable, key=rank)
        tied = tuple(match for match in usable if rank(match) == rank(best))
        error = next((_flawed(table, piece) for piece, _ in tied if piece.flaw), None)
        if len(tied) > 1 and not error:
            if tied not in self._conflicts:
                self._conflicts[tied] = self._conflict(table, program, tied)
            error = self._conflicts[tied]
        if error and not (table.lists_kernels and len(self._files.paths(program.source)) > 1):
            raise error
        return _Choice(best, error)

    def _conflict(
        self, table: KernelTable, program: Program, tied: Sequence[Match]
    ) -> RecipeError | None:
        """Return an error if equally good matches in several files differ, and otherwise None.

        Raises for a conflict that choosing one of the files would not resolve.
        """
        entry, target = shortened(program.entry), tied[0].piece.target
        if len({plain_name(symbol) for _, symbol in tied}) > 1:
            paths = listing(dict.fromkeys(piece.path for piece, _ in tied), most=3)
            symbols = listing(sorted({symbol for _, symbol in tied}), most=4)
            raise table.settings["entry"].error(
                f"`{entry}` fits several kernels of {paths}: {symbols}.", "Name one by its symbol."
            )
        distinct = {comparison_key(p, self._files.read(p.path), s): p.path for p, s in tied}
        if len(files := sorted({*distinct.values()})) > 1:
            return table.settings["source"].error(
                f"{listing(files, most=3)} each have `{entry}` for {target}, and those differ.",
                'Name one of them as `source`, or tell them apart as in "gemm_{TILE}.cubin".',
            )
        if len(distinct) > 1:
            raise table.settings["source"].error(
                f"{shortened(files[0])} has {len(distinct)} different kernels named `{entry}` for "
                f"{target}.",
                "Take its cubins out with `cuobjdump -xelf all`, and name one.",
            )
        return None

    def _check_targets(
        self, table: KernelTable, sources: Mapping[str, Names], notes: list[str]
    ) -> None:
        """Raise if a source has no file for any listed target, and note any skipped files."""
        skipped: list[str] = []
        for source, names in sources.items():
            good = {piece.path for piece in names.pieces if _covers(table, piece, table.targets)}
            if not good:
                own = listing(map(str, sorted({p.target for p in names.pieces if p.target})))
                fix = "rule it out with `where`" if source != table.program.source else "remake it"
                raise table.settings["source"].error(
                    f"{shortened(source)} is for {own}, and so for no listed target "
                    f"({listing(map(str, table.targets))}).",
                    f"Add its target to `targets`, or {fix}.",
                )
            skipped += sorted({piece.path for piece in names.pieces} - good)
        if skipped:
            notes.append(
                f"kernels.{table.name} skips the files that are for no listed target: "
                f"{listing(skipped, most=3)}."
            )


def _language(table: KernelTable) -> ReadyLanguage:
    assert isinstance(table.language, ReadyLanguage)
    return table.language


def _covers(table: KernelTable, piece: Piece, listed: Iterable[Target]) -> bool:
    """Whether the piece has code for any of the `listed` targets."""
    own = piece.target
    return own is not None and any(_language(table).made_for(own, target) for target in listed)


def _target(piece: Piece) -> Target:
    """Return the target of a piece that has kernels, and so must have a target."""
    assert piece.target
    return piece.target


def _check_flaws(table: KernelTable, pieces: Sequence[Piece]) -> None:
    """Raise if no piece is usable, or if a piece for a listed target cannot be read.

    An unreadable piece might have had the best code for that target.
    """
    for piece in pieces:
        if piece.symbols is None and _covers(table, piece, table.targets):
            raise _flawed(table, piece)
    if all(piece.flaw for piece in pieces):
        raise _flawed(table, pieces[0])


def _flawed(table: KernelTable, piece: Piece) -> RecipeError:
    return table.settings["source"].error(f"{shortened(piece.path)} {piece.flaw}", piece.fix)


def _no_kernel(table: Setting, program: Program, names: Names) -> RecipeError:
    return table["entry"].error(
        f"`{program.entry}` matches no kernel of {shortened(program.source)}. "
        f"It has {listing(names.listed()) or 'none'}.",
        "Correct `entry` or `source`.",
    )
