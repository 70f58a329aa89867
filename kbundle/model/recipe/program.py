"""The keys of a kernel's table that say where its code is and how to compile it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kbundle.model.candidates import Value, spell
from kbundle.model.errors import suggestion
from kbundle.model.recipe.options import parse_options
from kbundle.model.recipe.settings import Setting
from kbundle.model.targets import Target

PLACEHOLDER = re.compile(r"\{\s*([A-Za-z_]\w*)\s*\}")
_FAMILIES = {100: (100, 103), 120: (120, 121)}


@dataclass(frozen=True)
class Program:
    """Where a kernel's code is, and how to compile it. Paths are relative to the recipe."""

    source: str
    entry: str
    language: str = "cuda"
    compiler: str = "auto"
    include: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    defines: tuple[tuple[str, str], ...] = ()
    signature: tuple[tuple[str, str], ...] = ()
    strided: tuple[str, ...] = ()
    """The arrays of a cuTile kernel whose layout its code may not assume."""
    function: str = ""
    """A Python kernel's bound entry. Its module holds no other, so this tells units apart."""

    @property
    def is_pattern(self) -> bool:
        return bool(set(self.entry) & set("*?[")) and not set(self.entry) & set("<(")

    def bind(self, params: Mapping[str, Value]) -> tuple["Program", dict[str, Value]]:
        """Fill in `entry` and `signature`. Returns that program and the parameters left over."""
        used = set()

        def fill(match: re.Match[str]) -> str:
            used.add(match[1])
            return spell(params[match[1]])

        entry = PLACEHOLDER.sub(fill, self.entry)
        signature = tuple((arg, PLACEHOLDER.sub(fill, kind)) for arg, kind in self.signature)
        if self.language != "cuda":
            # A parameter of the signature may be a constant of the function as well.
            return replace(self, entry=entry, signature=signature, function=entry), dict(params)
        rest = {name: value for name, value in params.items() if name not in used}
        return replace(self, entry=entry, signature=signature), rest

    def real_targets(self, targets: tuple[Target, ...]) -> tuple[Target, ...]:
        """What the code that is compiled for `targets` runs on.

        From 9.0 on, Triton and cuTile write code for one capability only, whatever is asked. Under
        the name sm_100 it would be offered to a 10.3 device, which cannot load it.
        """
        if self.language == "cuda":
            return targets
        real = set()
        for target in targets:
            members = _FAMILIES.get(target.sm) if target.suffix == "f" else None
            real |= {Target(sm, "a" if sm >= 90 else "") for sm in members or [target.sm]}
        return tuple(sorted(real))


def parse_program(table: Setting, defaults: Setting) -> Program:
    language = table["language"].choice(("cuda", "triton", "cutile")) if table["language"] else None
    compiler = table["compiler"] or defaults["compiler"]
    flags = parse_options(table["options"] or defaults["options"])
    include = [item.path() for owner in (table, defaults) for item in owner["include"].items()]
    defines = dict(flags.defines)
    for owner in (defaults, table):
        for macro, item in owner["defines"].table().items():
            defines[item.identifier(macro)] = macro_text(item.scalar())
    program = Program(
        source=table["source"].path(),
        entry=table["entry"].line().strip(),
        include=tuple(dict.fromkeys(include + flags.include)),
        signature=tuple((arg, kind.line()) for arg, kind in table["signature"].table().items()),
    )
    _check_entry(table, program)
    if language in ("triton", "cutile"):
        for key in ("options", "defines", "compiler"):
            if table[key]:
                raise table[key].error(f"this key is for CUDA C++, not {language}. Remove it.")
        if program.is_pattern:
            raise table["entry"].error("patterns are for CUDA C++. Give each function a table.")
        return replace(program, language=language)
    if program.source.endswith(".py"):
        raise table["source"].error('this is Python. Set language = "triton" or "cutile".')
    if program.signature:
        raise table["signature"].error("the compiler supplies CUDA C++ types. Remove this key.")
    return replace(
        program,
        compiler=compiler.choice(("auto", "nvrtc", "nvcc")) if compiler else "auto",
        options=tuple(flags.options),
        defines=tuple(sorted(defines.items())),
    )


def macro_text(value: Value) -> str:
    """A value as a macro's body. Booleans are 1 and 0, which `#if` reads too."""
    return str(int(value) if isinstance(value, bool) else value)


def _check_entry(table: Setting, program: Program) -> None:
    names = [*table["params"].table(), *table["tune"].table()]
    templates = {"entry": program.entry, "signature": " ".join(k for _, k in program.signature)}
    for key, template in templates.items():
        for name in PLACEHOLDER.findall(template):
            if name not in names:
                hint = suggestion(name, names) if names else "Declare it in `params` or `tune`."
                raise table[key].error(f"unknown parameter {name!r}. {hint}")
    if not program.entry:
        raise table["entry"].error("the entry is empty. Name the kernel function.")
    if program.is_pattern and PLACEHOLDER.search(program.entry):
        raise table["entry"].error("a pattern cannot hold parameters. Use one or the other.")
