"""Holds the table of a Triton or cuTile kernel to the Python function that it names."""

import re
from dataclasses import replace

from kbundle.model.candidates import Space
from kbundle.model.errors import suggestion
from kbundle.model.recipe.program import PLACEHOLDER, Program
from kbundle.model.recipe.settings import Setting
from kbundle.model.rules import EXPRESSION_LISTS, Rules
from kbundle.model.survey import Survey


def surveyed_key(survey: Survey, args: tuple[str, ...], tune: Space) -> list[str]:
    renamed = dict(zip(survey.args, args, strict=False))
    return [renamed.get(name, name) for name in survey.tune_by if name not in tune.names]


def check_against_autotuner(table: Setting, survey: Survey) -> None:
    """The recipe's `tune` replaces the function's configs, and does not add to them."""
    given = {**table["params"].table(), **table["tune"].table()}
    if not table["tune"] and (both := [name for name in survey.tune.names if name in given]):
        raise given[both[0]].error(
            "@triton.autotune sets this too. To replace its configs, list the candidates in `tune`."
        )
    read = set(re.findall(r"\w+", repr([table[key].value for key in EXPRESSION_LISTS])))
    if table["tune"] and (lost := [n for n in survey.tune.names if n in read - given.keys()]):
        raise table["tune"].error(
            f"this replaces the configs of @triton.autotune, so it must list {lost[0]} too."
        )


def check_against_function(table: Setting, program: Program, rules: Rules, survey: Survey) -> None:
    """Refuse what a Python kernel would otherwise ignore."""
    pairs = zip(rules.args, survey.args, strict=False)
    if len(rules.args) != len(survey.args) or any(a != b and a in survey.args for a, b in pairs):
        raise table["args"].error(
            f"{program.entry} takes ({', '.join(survey.args)}). "
            "Name those in that order, or remove this key."
        )
    for name, item in table["signature"].table().items():
        if name not in (*rules.args, *survey.args):
            raise item.error(f"a call passes no such argument. {suggestion(name, survey.args)}")
    for key in ("block", "cluster"):
        if table[key]:
            raise table[key].error(f"the {program.language} compiler sets this. Remove the key.")
    if survey.filters and not table["where"] and not table["tune"]:
        raise table.error(
            f"`prune_configs_by` runs {', '.join(survey.filters)}, and a bundle holds no Python. "
            "Restate it as `where`, or set where = [] if every config is valid for every call."
        )
    if PLACEHOLDER.search(program.entry):
        return  # Only the first function was surveyed, and the others may take other names.
    used = {*survey.constants, *PLACEHOLDER.findall(" ".join(k for _, k in program.signature))}
    used.update(name for key in EXPRESSION_LISTS for e in getattr(rules, key) for name in e.reads)
    for key in ("params", "tune"):
        for name, item in table[key].table().items():
            if name not in used:
                hint = suggestion(name, survey.constants)
                raise item.error(f"{program.entry} has no such constant or option. {hint}")


def in_own_names(program: Program, rules: Rules, survey: Survey) -> Program:
    """The program with each argument called what the function calls it, not what `args` does."""
    own = dict(zip(rules.args, survey.args, strict=True))
    return replace(
        program,
        signature=tuple((own.get(name, name), kind) for name, kind in program.signature),
        strided=tuple(own[name] for name in rules.strided if program.language == "cutile"),
    )
