"""The interface of a kernel language, through which the parser uses it without knowing its name."""

from collections.abc import Mapping

from kbundle.model.candidates import Value
from kbundle.model.code import Function
from kbundle.model.recipe.program import Program
from kbundle.model.recipe.settings import Setting
from kbundle.model.rules import Rules
from kbundle.model.source_info import SourceInfo
from kbundle.model.targets import Target

LANGUAGE_KEYS = ("options", "defines", "compiler", "signature", "generic")
"""The keys of a kernel's table that only some languages take."""


class Language:
    """A language sets the first three fields, and overrides only what is special about it."""

    name: str
    """The value of `language`."""
    title: str
    """What a message calls its source files."""
    suffixes: tuple[str, ...]
    """File endings that mark a source as this language's. It may have others too."""
    keys: tuple[str, ...] = ()
    """Which of LANGUAGE_KEYS the language takes."""
    compilers: tuple[str, ...] = ()
    """The values of `compiler` besides "auto"."""
    takes_patterns = False
    """Whether `entry` may be a pattern."""
    passes_extents = False
    """Whether its calling convention hands each array's shape and strides to the kernel."""
    ready = False
    """Whether its files come from another compiler. Their suffix then selects the language, and
    `source` may be a glob and hold parameters."""

    def key_refusal(self, key: str, owners: str) -> str:
        """Say why a table may not have `key`, which the languages titled `owners` take.

        The last sentence is the fix.
        """
        return f"this key is for {owners}, not {self.name}. Remove it."

    def real_targets(self, targets: tuple[Target, ...]) -> tuple[Target, ...]:
        """Return the targets of the code that the compiler produces when asked for `targets`."""
        return targets

    def narrowed(self, own: tuple[Target, ...], wanted: tuple[Target, ...]) -> tuple[Target, ...]:
        """Return those of a kernel's `own` targets that `--target` asks for."""
        return tuple(target for target in self.real_targets(wanted) if target in own)

    def lists_kernels(self, program: Program) -> bool:
        """Whether the table stands for each match of a pattern, and not for one kernel."""
        return program.is_pattern

    def needs_source_info(self, program: Program) -> bool:
        """Whether a compiler must describe the source before the table's rules can be read."""
        return program.is_pattern

    def expand_table(self, table: Setting) -> Setting:
        """Return the table with any shorthand spelled out."""
        return table

    def multiples(self, program: Program, info: SourceInfo) -> dict[str, bool]:
        """Return the parameters that only say what an argument is a multiple of.

        Each maps to True if that argument is an integer, and to False if it is a pointer.
        """
        return {}

    def check_table(self, table: Setting, info: SourceInfo) -> None:
        """Refuse a table that contradicts its source. This runs before its rules are read."""

    def complete_program(
        self, table: Setting, program: Program, rules: Rules, info: SourceInfo
    ) -> Program:
        """Return the program to compile, given its rules. Refuse rules that do not fit it."""
        return program

    def bind(
        self, program: Program, params: Mapping[str, Value]
    ) -> tuple[Program, dict[str, Value]]:
        """Return one candidate's program, and the constants that it is compiled with."""
        return program.bind(params)

    def typed(self, program: Program, params: Mapping[str, Value], function: Function) -> Function:
        """Add to a candidate's function the types that only its table knows. Raises RecipeError."""
        return function
