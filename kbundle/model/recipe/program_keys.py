"""Parses the keys of a kernel's table that say where its code is and how to compile it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from kbundle.model.errors import suggestion
from kbundle.model.recipe.language import LANGUAGE_KEYS, Language
from kbundle.model.recipe.options import parse_options
from kbundle.model.recipe.program import PLACEHOLDER, Program, macro_text
from kbundle.model.recipe.settings import Setting


def parse_program(table: Setting, defaults: Setting, languages: Mapping[str, Language]) -> Program:
    """Read a kernel's program from its table and from `defaults`, which is the `[compile]` table.

    Any default that the kernel's language does not take is ignored.
    """
    name = _language(table, languages)
    language = languages[name]
    flags = parse_options(table["options"] or defaults["options"])
    include = [item.path() for owner in (table, defaults) for item in owner["include"].items()]
    defines = dict(flags.defines)
    for owner in (defaults, table):
        for macro, item in owner["defines"].table().items():
            defines[item.identifier(macro)] = macro_text(item.scalar())
    program = Program(
        source=table["source"].path(),
        entry=table["entry"].line().strip(),
        language=name,
        include=tuple(dict.fromkeys(include + flags.include)),
        options=tuple(flags.options) if "options" in language.keys else (),
        defines=tuple(sorted(defines.items())) if "defines" in language.keys else (),
        signature=tuple((arg, kind.line()) for arg, kind in table["signature"].table().items()),
    )
    _check_entry(table, program, language)
    _check_language(table, program, languages)
    compiler = table["compiler"] or defaults["compiler"]
    if compiler and "compiler" in language.keys:
        return replace(program, compiler=compiler.choice(("auto", *language.compilers)))
    return program


def _language(table: Setting, languages: Mapping[str, Language]) -> str:
    if table["language"]:
        return table["language"].choice(languages)
    default, source = next(iter(languages)), table["source"].path()
    if source.endswith(languages[default].suffixes):
        return default
    ready = (n for n, each in languages.items() if each.ready and source.endswith(each.suffixes))
    return next(ready, default)


def _check_entry(table: Setting, program: Program, language: Language) -> None:
    names = [*table["params"].table(), *table["tune"].table()]
    templates = {"entry": program.entry, "signature": " ".join(k for _, k in program.signature)}
    if language.ready:
        templates["source"] = program.source
    for key, template in templates.items():
        for name in PLACEHOLDER.findall(template):
            if name not in names:
                hint = suggestion(name, names) if names else "Declare it in `params` or `tune`."
                raise table[key].error(f"unknown parameter {name!r}.", hint)
    if not program.entry:
        raise table["entry"].error("the entry is empty.", "Name the kernel function.")
    if program.is_pattern and PLACEHOLDER.search(program.entry):
        raise table["entry"].error("a pattern cannot hold parameters.", "Use one or the other.")


def _check_language(table: Setting, program: Program, languages: Mapping[str, Language]) -> None:
    """Refuse a source, key or pattern that belongs to another language.

    Looking at a language imports it, so the others are looked at only to word an error.
    """
    language, source = languages[program.language], program.source
    if not source.endswith(language.suffixes) and (
        owners := [other for other in languages.values() if source.endswith(other.suffixes)]
    ):
        names = " or ".join(f'"{other.name}"' for other in owners)
        raise table["source"].error(f"this is {_titles(owners)}.", f"Set language = {names}.")
    for key in LANGUAGE_KEYS:
        # An empty table of types says nothing, and so is harmless in any language.
        given = bool(program.signature if key == "signature" else table[key])
        if given and key not in language.keys:
            titles = _titles(other for other in languages.values() if key in other.keys)
            cause, _, fix = language.key_refusal(key, titles).rpartition(". ")
            raise table[key].error(f"{cause}.", fix)
    if program.is_pattern and not language.takes_patterns:
        titles = _titles(other for other in languages.values() if other.takes_patterns)
        raise table["entry"].error(f"patterns are for {titles}.", "Give each function a table.")


def _titles(languages: Iterable[Language]) -> str:
    return " or ".join(dict.fromkeys(language.title for language in languages))
