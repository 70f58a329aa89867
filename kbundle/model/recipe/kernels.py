"""One `[kernels.NAME]` table."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kbundle.model.candidates import Axis, Space, Value, encode
from kbundle.model.errors import suggestion
from kbundle.model.expressions import DEVICE_NAMES, Expression
from kbundle.model.recipe.language import LANGUAGE_KEYS, Language
from kbundle.model.recipe.program import Program
from kbundle.model.recipe.program_keys import parse_program
from kbundle.model.recipe.settings import Setting
from kbundle.model.rules import EXPRESSION_LISTS, MAX_SPACE, Rules, holds
from kbundle.model.source_info import SourceInfo
from kbundle.model.targets import Target

COMPILE_KEYS = ("include", "options", "defines", "compiler")
_KEYS = (
    *LANGUAGE_KEYS,
    *EXPRESSION_LISTS,
    *("source", "entry", "language", "include", "targets", "args", "params", "infer", "tune"),
    *("shared", "strided", "cooperative", "dependent_launch", "keep", "tolerance", "sample"),
)


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float


@dataclass(frozen=True)
class KernelSpec:
    """One kernel, known in full."""

    language: Language
    program: Program
    rules: Rules
    table: str
    """The name of its table. This differs from the kernel's name if a pattern matched it."""
    listed_targets: tuple[Target, ...]
    """The targets that the recipe gives, before the source or `--target` narrows them."""
    keep: tuple[Expression, ...] = ()
    tolerance: Tolerance | None = None
    own_targets: bool = False
    """Whether its table or its source limits its targets, so that `--target` adds none."""
    generic: tuple[str, ...] = ()
    """Some of the `params`. Each shipped candidate is also shipped with their least values."""

    def match(self, entry: str, targets: tuple[Target, ...] | None = None) -> "KernelSpec":
        """Return one kernel of this pattern, with its own `targets` if it has any."""
        return replace(
            self,
            program=replace(self.program, entry=entry),
            rules=replace(self.rules, name=entry, targets=targets or self.rules.targets),
            own_targets=self.own_targets or bool(targets),
        )

    def kept(self) -> Iterator[tuple[Target, int, Expression]]:
        """Yield each declared candidate that `keep` wants, once for each rule that it meets."""
        rules = self.rules
        if not self.keep:
            return
        for target in rules.targets:
            for combination in range(rules.params.size):
                for ordinal in rules.declared(combination, target):
                    params = rules.space.values(ordinal)
                    yield from (
                        (target, ordinal, r) for r in self.keep if holds([r], params, target)
                    )


@dataclass(frozen=True)
class KernelTable:
    """A table as parsed. Its rules are read by `complete`, since the source may add to them."""

    name: str
    language: Language
    program: Program
    targets: tuple[Target, ...]
    settings: Setting

    @classmethod
    def parse(
        cls,
        name: str,
        table: Setting,
        defaults: Setting,
        targets: tuple[Target, ...],
        languages: Mapping[str, Language],
    ) -> "KernelTable":
        table.table(_KEYS)
        if not name or not name.isprintable():
            raise table.error("a kernel's name must be printable and not empty.", "Rename it.")
        if table["targets"]:
            targets = parse_targets(table["targets"])
        if not targets:
            raise table.error("no targets.", 'Add targets = ["sm_90"] at the top of the recipe.')
        program = parse_program(table, defaults, languages)
        language = languages[program.language]
        if (expanded := language.expand_table(table)) is not table:
            table, program = expanded, parse_program(expanded, defaults, languages)
        return cls(name, language, program, language.real_targets(targets), table)

    @property
    def needs_source_info(self) -> bool:
        return self.language.needs_source_info(self.program)

    @property
    def lists_kernels(self) -> bool:
        return self.language.lists_kernels(self.program)

    @property
    def first_params(self) -> dict[str, Value]:
        """The first value of each parameter that the table declares."""
        params, tune = _space(self.settings["params"]), _space(self.settings["tune"])
        return {**params.values(0), **tune.values(0)}

    def complete(self, info: SourceInfo) -> KernelSpec:
        """Return the table's kernel. For a pattern, it is the template of `KernelSpec.match`."""
        table, language = self.settings, self.language
        params = _space(table["params"])
        tune = _space(table["tune"]) if table["tune"] else info.tune
        args = tuple(item.identifier() for item in table["args"].items()) or info.args
        names = params.names + tune.names
        language.check_table(table, info)
        _check_names(table, [*args, *names])
        _check_size(table, params, tune)

        def expression(item: Setting) -> Expression:
            text = item.text() if isinstance(item.value, str) else repr(item.scalar())
            return Expression.parse(text, item.place, names, args)

        lists: dict[str, Any] = {
            key: tuple(map(expression, table[key].items())) for key in EXPRESSION_LISTS
        }
        if not table["tune_by"]:
            inherited = replace(table["tune_by"], value=_source_tune_by(info, args, tune))
            lists["tune_by"] = tuple(map(expression, inherited.items()))
        multiples = language.multiples(self.program, info)
        rules = Rules(
            name=self.name,
            targets=info.targets or self.targets,
            args=args,
            params=params,
            tune=tune,
            infer={k: expression(item) for k, item in table["infer"].table(params.names).items()},
            shared=expression(table["shared"]) if table["shared"] else None,
            strided=tuple(_argument(item, args) for item in table["strided"].items()),
            cooperative=table["cooperative"].flag(),
            dependent_launch=table["dependent_launch"].flag(),
            sample=table["sample"].count() if table["sample"] else None,
            passes_extents=language.passes_extents,
            multiples=tuple(name for name in params.names if name in multiples),
            **lists,
        )
        keep = tuple(map(expression, table["keep"].items()))
        _check_reads(table, rules, keep)
        program = language.complete_program(table, self.program, rules, info)
        tolerance = _tolerance(table["tolerance"])
        own_targets = bool(table["targets"] or info.targets)
        generic = tuple(n for n in rules.multiples if multiples[n] and table["generic"].flag())
        listed = self.name, self.targets
        return KernelSpec(language, program, rules, *listed, keep, tolerance, own_targets, generic)


def parse_targets(setting: Setting) -> tuple[Target, ...]:
    return tuple(sorted({item.convert(Target.parse) for item in setting.items()}))


def _space(setting: Setting) -> Space:
    axes = []
    for name, values in setting.table().items():
        distinct: dict[str, Value] = {}
        for item in values.items():
            if (key := encode(item.scalar())) in distinct:
                raise item.error(f"{item.value!r} is listed twice.", "Remove one.")
            distinct[key] = item.value
        if not distinct:
            raise values.error("the list is empty.", "Give at least one value.")
        axes.append(Axis.of(values.identifier(name), distinct.values()))
    return Space(tuple(axes))


def _source_tune_by(info: SourceInfo, args: tuple[str, ...], tune: Space) -> list[str]:
    """Return the source's own `tune_by`, in the names that the table gives its arguments."""
    renamed = dict(zip(info.args, args, strict=False))
    return [renamed.get(name, name) for name in info.tune_by if name not in tune.names]


def _argument(item: Setting, args: tuple[str, ...]) -> str:
    if item.text() not in args:
        raise item.error(f"{item.value!r} is not in `args`.", suggestion(item.value, args))
    return item.text()


def _check_names(table: Setting, names: list[str]) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise table.error(
                f"{name!r} is declared twice among `args`, `params` and `tune`.",
                "Rename or remove one of the two.",
            )
        if name in DEVICE_NAMES:
            raise table.error(f"{name!r} is reserved in expressions.", "Choose another name.")
        seen.add(name)


def _check_size(table: Setting, params: Space, tune: Space) -> None:
    size = params.size * min(tune.size, table["sample"].count() if table["sample"] else tune.size)
    if size > MAX_SPACE:
        raise table.error(
            f"{size:,} candidates are declared and the limit is {MAX_SPACE:,}.",
            "List fewer values, or set `sample`.",
        )


def _check_reads(table: Setting, rules: Rules, keep: tuple[Expression, ...]) -> None:
    def forbid(key: str, expressions: Any, names: set[str], reason: str) -> None:
        for expression in expressions:
            if banned := sorted(expression.reads & names):
                raise table[key].error(
                    f"`{expression.text}` reads {banned[0]}, but {reason}.",
                    f"Rewrite it without {banned[0]}.",
                )

    for key in ("grid", "block", "cluster"):
        if len(getattr(rules, key)) > 3:
            raise table[key].error("there are only three dimensions.", "List at most three.")
    tuned, every = set(rules.tune.names), set(rules.space.names)
    forbid("infer", rules.infer.values(), every, "`infer` can read only arguments and the device")
    forbid("tune_by", rules.tune_by, tuned, "the bucket is needed before that is chosen")
    at_call = {name for condition in keep for name in condition.reads} - every - {"sm"}
    forbid("keep", keep, at_call, "`keep` can read only parameters and `sm`")


def _tolerance(setting: Setting) -> Tolerance | None:
    if not setting:
        return None
    if not isinstance(setting.value, dict):
        return Tolerance(setting.number(), setting.number())
    given = {key: item.number() for key, item in setting.table(("rtol", "atol")).items()}
    return Tolerance(given.get("rtol", 0), given.get("atol", 0))
