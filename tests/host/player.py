"""Plays the driver double's launches on the host, so that they compute real results."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kbundle.bundle.reader import Bundle
from kbundle.compiler.recipes import read_recipe
from tests.double import Launch
from tests.host.program import HostProgram, require_compiler


class Player:
    """A callback for `Double.on_launch` that runs any candidate of one recipe.

    Candidates that differ only in a macro have the same symbol. If the recipe has any, pass the
    `bundle` being launched from: its cubins tell them apart.
    """

    def __init__(self, folder: Path, bundle: Path | None = None) -> None:
        require_compiler()
        kernels = read_recipe(folder).self_contained

        entries = defaultdict(set)
        for kernel in kernels.values():
            rules, source = kernel.rules, kernel.program.source
            for ordinal in range(rules.space.size):
                if any(rules.declares(ordinal, target) for target in rules.targets):
                    bound, macros = kernel.program.bind(rules.candidate(ordinal).params)
                    unit = source, bound.include, bound.defines, frozenset(macros.items())
                    entries[unit].add(bound.entry)

        def build(unit):
            source, include, defines, macros = unit
            paths = [folder / path for path in include]
            return HostProgram(folder / source, paths, dict([*defines, *macros]), [*entries[unit]])

        with ThreadPoolExecutor() as pool:
            self._programs = {
                (symbol, macros): program
                for (*_, macros), program in zip(entries, pool.map(build, entries), strict=True)
                for symbol in program.symbols
            }

        self._macros = {}
        if bundle:
            reader = Bundle(bundle)
            for variant in reader.variants():
                _, macros = kernels[variant.candidate.kernel].program.bind(variant.candidate.params)
                if macros:
                    self._macros[reader.module(variant.module).image] = frozenset(macros.items())

    def __call__(self, launch: Launch) -> None:
        program = self._programs[launch.function, self._macros.get(launch.cubin, frozenset())]
        entry = program.symbols[launch.function]
        program.launch(entry, launch.grid, launch.block, launch.shared, launch.arguments)
