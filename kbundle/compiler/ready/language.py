"""Defines how a recipe's table is interpreted when its source is ready code."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace

from kbundle.compiler.ready import parameters
from kbundle.model.candidates import Value
from kbundle.model.code import Function
from kbundle.model.recipe import Language, Program
from kbundle.model.recipe.program import PLACEHOLDER, filled
from kbundle.model.recipe.settings import Setting
from kbundle.model.targets import Target


class ReadyLanguage(Language, ABC):
    ready = takes_patterns = True

    @abstractmethod
    def made_for(self, own: Target, listed: Target) -> Target | None:
        """Return the target of the code that a file for `own` gives for the `listed` target.

        Return None if the file gives no code for that target.
        """

    def serves(self, own: Target, target: Target) -> bool:
        """Whether a file for `own` gives code for every device that runs `target`."""
        made = self.made_for(own, target)
        return made is not None and set(made.capabilities) >= set(target.capabilities)

    def narrowed(self, own: tuple[Target, ...], wanted: tuple[Target, ...]) -> tuple[Target, ...]:
        return tuple(t for t in own if any(other.sm in t.capabilities for other in wanted))

    def lists_kernels(self, program: Program) -> bool:
        # Where parameters choose the file, a pattern finds the one kernel in it.
        return program.is_pattern and not PLACEHOLDER.search(program.source)

    def needs_source_info(self, program: Program) -> bool:
        return True

    def expand_table(self, table: Setting) -> Setting:
        types = table["signature"].table()
        if table["args"] or not types:
            return table
        args = [name for name, kind in types.items() if kind.value != parameters.NULL]
        return replace(table, value={**table.value, "args": args})

    def bind(
        self, program: Program, params: Mapping[str, Value]
    ) -> tuple[Program, dict[str, Value]]:
        """Fill in the parameters, and drop the signature.

        Types change no code, so tables that differ only in their types still share a module.
        """
        source, entry = filled(program.source, params), filled(program.entry, params)
        return replace(program, source=source, entry=entry, include=(), signature=()), {}

    def typed(self, program: Program, params: Mapping[str, Value], function: Function) -> Function:
        if not program.signature:
            return function
        types = {name: filled(kind, params) for name, kind in program.signature}
        return replace(function, parameters=parameters.declared(types, function.parameters))


class MachineCode(ReadyLanguage):
    name = "cubin"
    title = "machine code"
    suffixes = (".cubin", ".fatbin")
    keys = ("signature",)

    def made_for(self, own: Target, listed: Target) -> Target | None:
        return own if listed.sm in own.capabilities else None


CUBINS = MachineCode()
