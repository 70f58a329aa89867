"""The base class for languages whose `entry` is a Python function, which the table must fit."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from kbundle.compiler.backend import Backend
from kbundle.compiler.python import installed
from kbundle.compiler.python.imports import files_of, import_candidates, import_roots, names_module
from kbundle.compiler.source_files import SourceFiles
from kbundle.model.candidates import Value
from kbundle.model.errors import suggestion
from kbundle.model.recipe.program import PLACEHOLDER, Program
from kbundle.model.recipe.settings import Setting
from kbundle.model.rules import EXPRESSION_LISTS, Rules
from kbundle.model.source_info import SourceInfo
from kbundle.model.targets import Target

_FAMILIES = {100: (100, 103), 120: (120, 121)}
_MULTIPLE = re.compile(rf":\s*{PLACEHOLDER.pattern}")
_FIXED = re.compile(r"\s*([\w {}]+?)\s*:\s*([2-9]|[1-9]\d{1,9})\s*")


class PythonBackend(Backend):
    title = "Python"
    suffixes = (".py",)
    keys = ("signature", "generic")

    def real_targets(self, targets: tuple[Target, ...]) -> tuple[Target, ...]:
        """Replace each target with the native target of each capability that it stands for.

        From 9.0 on, Triton and cuTile write code for one capability only, whatever is asked. Under
        the name sm_100, that code would be offered to a 10.3 device, which cannot load it.
        """
        real = set()
        for target in targets:
            members = _FAMILIES.get(target.sm) if target.suffix == "f" else None
            real |= {Target.native(sm) for sm in members or [target.sm]}
        return tuple(sorted(real))

    def needs_source_info(self, program: Program) -> bool:
        return True

    def expand_table(self, table: Setting) -> Setting:
        """With `generic`, turn each integer's `:N` into a parameter whose values are N and 1."""
        types = table["signature"].table() if table["generic"].flag() else {}
        fixed = {arg: m for arg, kind in types.items() if (m := _FIXED.fullmatch(kind.line()))}
        if not fixed:
            return table
        keys = {
            key: {name: item.value for name, item in table[key].table().items()}
            for key in ("signature", "params", "infer")
        }
        for arg, (kind, multiple) in ((arg, match.groups()) for arg, match in fixed.items()):
            keys["signature"][arg] = f"{kind}:{{{(name := f'{arg}_multiple')}}}"
            keys["params"][name] = [int(multiple), 1]
            keys["infer"][name] = f"1 if {arg} % {multiple} else {multiple}"
        return replace(table, value=table.value | keys)

    def multiples(self, program: Program, info: SourceInfo) -> dict[str, bool]:
        found: dict[str, bool] = {}
        elsewhere = {*info.constants, *PLACEHOLDER.findall(program.entry)}
        for _, kind in program.signature:
            elsewhere.update(PLACEHOLDER.findall(_MULTIPLE.sub("", kind)))
            for match in _MULTIPLE.finditer(kind):
                is_address = "*" in kind or "]" in kind[: match.start()]
                found[match[1]] = found.get(match[1], False) or not is_address
        return {name: of_integer for name, of_integer in found.items() if name not in elsewhere}

    def complete_program(
        self, table: Setting, program: Program, rules: Rules, info: SourceInfo
    ) -> Program:
        """Check the table, and rename its arguments from the names in `args` to the function's."""
        _check_against_function(table, program, rules, info)
        own = dict(zip(rules.args, info.args, strict=True))
        return replace(
            program,
            signature=tuple((own.get(name, name), kind) for name, kind in program.signature),
            strided=tuple(own[name] for name in rules.strided) if self.passes_extents else (),
        )

    def bind(
        self, program: Program, params: Mapping[str, Value]
    ) -> tuple[Program, dict[str, Value]]:
        bound, _ = program.bind(params)
        # A parameter of the signature may be a constant of the function as well.
        return replace(bound, function=bound.entry), dict(params)

    def roots(self, program: Program, files: SourceFiles) -> list[str] | None:
        if files.exists(program.source) or not names_module(program.source):
            return super().roots(program, files)
        return [*filter(files.exists, files_of(program.source, import_roots(program)))]

    def scan(self, program: Program, path: str, files: SourceFiles) -> Iterable[str]:
        return import_candidates(program, path, files.read(path) or b"")

    def locate(self, path: str) -> str | None:
        return installed.locate(path)


def _check_against_function(
    table: Setting, program: Program, rules: Rules, info: SourceInfo
) -> None:
    """Raise for a table whose keys do not fit the function, or that the function would ignore."""
    pairs = zip(rules.args, info.args, strict=False)
    if len(rules.args) != len(info.args) or any(a != b and a in info.args for a, b in pairs):
        raise table["args"].error(
            f"{program.entry} takes ({', '.join(info.args)}).",
            "List those names in that order, or remove this key.",
        )
    for name, item in table["signature"].table().items():
        if name not in (*rules.args, *info.args):
            raise item.error("a call passes no such argument.", suggestion(name, info.args))
    for key in ("block", "cluster"):
        if table[key]:
            raise table[key].error(f"the {program.language} compiler sets this.", "Remove the key.")
    if PLACEHOLDER.search(program.entry):
        return  # Only the first function was described, and the others may take other names.
    used = {*info.constants, *PLACEHOLDER.findall(" ".join(k for _, k in program.signature))}
    used.update(name for key in EXPRESSION_LISTS for e in getattr(rules, key) for name in e.reads)
    for key in ("params", "tune"):
        for name, item in table[key].table().items():
            if name not in used:
                hint = suggestion(name, info.constants)
                raise item.error(f"{program.entry} has no such constant or option.", hint)
