"""One `[kernels.NAME]` table."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kbundle.model.candidates import Axis, Space, Value, encode, spell
from kbundle.model.errors import suggestion
from kbundle.model.expressions import DEVICE_NAMES, Expression
from kbundle.model.recipe.options import parse_options
from kbundle.model.recipe.settings import Setting
from kbundle.model.rules import EXPRESSION_LISTS, MAX_SPACE, Rules
from kbundle.model.survey import Survey
from kbundle.model.targets import Target

COMPILE_KEYS = ("include", "options", "defines", "compiler")
_KEYS = (
    *COMPILE_KEYS,
    *EXPRESSION_LISTS,
    *("source", "entry", "language", "signature", "targets", "args", "params", "infer", "tune"),
    *("shared", "strided", "cooperative", "dependent_launch", "keep", "tolerance", "sample"),
)
_PLACEHOLDER = re.compile(r"\{\s*([A-Za-z_]\w*)\s*\}")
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

        entry = _PLACEHOLDER.sub(fill, self.entry)
        signature = tuple((arg, _PLACEHOLDER.sub(fill, kind)) for arg, kind in self.signature)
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


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float


@dataclass(frozen=True)
class KernelSpec:
    program: Program
    rules: Rules
    keep: tuple[Expression, ...] = ()
    tolerance: Tolerance | None = None
    own_targets: bool = False


@dataclass(frozen=True)
class Pending:
    """A table whose rules are not read yet, since they may need a survey of the source."""

    name: str
    program: Program
    targets: tuple[Target, ...]
    table: Setting

    @classmethod
    def parse(
        cls, name: str, table: Setting, defaults: Setting, targets: tuple[Target, ...]
    ) -> "Pending":
        table.table(_KEYS)
        if not name or not name.isprintable():
            raise table.error("a kernel's name must be printable and not empty.")
        if table["targets"]:
            targets = parse_targets(table["targets"])
        if not targets:
            raise table.error('no targets. Add targets = ["sm_90"] at the top of the recipe.')
        program = _program(table, defaults)
        return cls(name, program, program.real_targets(targets), table)

    @property
    def needs_survey(self) -> bool:
        return self.program.language != "cuda" or self.program.is_pattern

    @property
    def example(self) -> dict[str, Value]:
        """The first value of each parameter that the table declares."""
        return {**_space(self.table["params"]).values(0), **_space(self.table["tune"]).values(0)}

    def complete(self, survey: Survey) -> dict[str, KernelSpec]:
        if not self.program.is_pattern:
            return {self.name: self._spec(self.name, self.program, survey)}
        return {
            entry: self._spec(entry, replace(self.program, entry=entry), survey)
            for entry in survey.entries
        }

    def _spec(self, name: str, program: Program, survey: Survey) -> KernelSpec:
        table = self.table
        params = _space(table["params"])
        tune = _space(table["tune"]) if table["tune"] else survey.tune
        args = tuple(item.identifier() for item in table["args"].items()) or survey.args
        names = params.names + tune.names
        _check_names(table, [*args, *names])
        _check_size(table, params, tune)

        def expression(item: Setting) -> Expression:
            text = item.text() if isinstance(item.value, str) else repr(item.scalar())
            return Expression.parse(text, item.place, names, args)

        lists: dict[str, Any] = {
            key: tuple(map(expression, table[key].items())) for key in EXPRESSION_LISTS
        }
        if not table["tune_by"]:
            surveyed = replace(table["tune_by"], value=_surveyed_key(survey, args, tune))
            lists["tune_by"] = tuple(map(expression, surveyed.items()))
        rules = Rules(
            name=name,
            targets=self.targets,
            args=args,
            params=params,
            tune=tune,
            infer={k: expression(item) for k, item in table["infer"].table(params.names).items()},
            shared=expression(table["shared"]) if table["shared"] else None,
            strided=tuple(_argument(item, args) for item in table["strided"].items()),
            cooperative=table["cooperative"].flag(),
            dependent_launch=table["dependent_launch"].flag(),
            sample=table["sample"].count() if table["sample"] else None,
            passes_extents=program.language == "cutile",
            **lists,
        )
        keep = tuple(map(expression, table["keep"].items()))
        _check_reads(table, rules, keep)
        if program.language != "cuda":
            _check_against_function(table, program, rules, survey)
            program = _in_own_names(program, rules, survey)
        tolerance = _tolerance(table["tolerance"])
        return KernelSpec(program, rules, keep, tolerance, own_targets=bool(table["targets"]))


def parse_targets(setting: Setting) -> tuple[Target, ...]:
    return tuple(sorted({item.convert(Target.parse) for item in setting.items()}))


def _program(table: Setting, defaults: Setting) -> Program:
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
        for name in _PLACEHOLDER.findall(template):
            if name not in names:
                hint = suggestion(name, names) if names else "Declare it in `params` or `tune`."
                raise table[key].error(f"unknown parameter {name!r}. {hint}")
    if not program.entry:
        raise table["entry"].error("the entry is empty. Name the kernel function.")
    if program.is_pattern and _PLACEHOLDER.search(program.entry):
        raise table["entry"].error("a pattern cannot hold parameters. Use one or the other.")


def _space(setting: Setting) -> Space:
    axes = []
    for name, values in setting.table().items():
        distinct: dict[str, Value] = {}
        for item in values.items():
            if (key := encode(item.scalar())) in distinct:
                raise item.error(f"{item.value!r} is listed twice. Remove one.")
            distinct[key] = item.value
        if not distinct:
            raise values.error("the list is empty. Give at least one value.")
        axes.append(Axis.of(values.identifier(name), distinct.values()))
    return Space(tuple(axes))


def _argument(item: Setting, args: tuple[str, ...]) -> str:
    if item.text() not in args:
        raise item.error(f"{item.value!r} is not in `args`. {suggestion(item.value, args)}")
    return item.text()


def _check_names(table: Setting, names: list[str]) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise table.error(f"{name!r} is declared twice among `args`, `params` and `tune`.")
        if name in DEVICE_NAMES:
            raise table.error(f"{name!r} is reserved in expressions. Choose another name.")
        seen.add(name)


def _check_size(table: Setting, params: Space, tune: Space) -> None:
    size = params.size * min(tune.size, table["sample"].count() if table["sample"] else tune.size)
    if size > MAX_SPACE:
        raise table.error(
            f"{size:,} candidates are declared and the limit is {MAX_SPACE:,}. "
            "List fewer values, or set `sample`."
        )


def _check_reads(table: Setting, rules: Rules, keep: tuple[Expression, ...]) -> None:
    def forbid(key: str, expressions: Any, names: set[str], reason: str) -> None:
        for expression in expressions:
            if banned := sorted(expression.reads & names):
                raise table[key].error(f"`{expression.text}` reads {banned[0]}, but {reason}.")

    for key in ("grid", "block", "cluster"):
        if len(getattr(rules, key)) > 3:
            raise table[key].error("there are only three dimensions. List at most three.")
    tuned, every = set(rules.tune.names), set(rules.space.names)
    forbid("infer", rules.infer.values(), every, "`infer` can read only arguments and the device")
    forbid("tune_by", rules.tune_by, tuned, "the bucket is needed before that is chosen")
    at_call = {name for condition in keep for name in condition.reads} - every - {"sm"}
    forbid("keep", keep, at_call, "`keep` can read only parameters and `sm`")


def _surveyed_key(survey: Survey, args: tuple[str, ...], tune: Space) -> list[str]:
    renamed = dict(zip(survey.args, args, strict=False))
    return [renamed.get(name, name) for name in survey.tune_by if name not in tune.names]


def _check_against_function(table: Setting, program: Program, rules: Rules, survey: Survey) -> None:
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
    if _PLACEHOLDER.search(program.entry):
        return  # Only the first function was surveyed, and the others may take other names.
    used = {*survey.constants, *_PLACEHOLDER.findall(" ".join(k for _, k in program.signature))}
    used.update(name for key in EXPRESSION_LISTS for e in getattr(rules, key) for name in e.reads)
    for key in ("params", "tune"):
        for name, item in table[key].table().items():
            if name not in used:
                hint = suggestion(name, survey.constants)
                raise item.error(f"{program.entry} has no such constant or option. {hint}")


def _in_own_names(program: Program, rules: Rules, survey: Survey) -> Program:
    """The program with each argument called what the function calls it, not what `args` does."""
    own = dict(zip(rules.args, survey.args, strict=True))
    return replace(
        program,
        signature=tuple((own.get(name, name), kind) for name, kind in program.signature),
        strided=tuple(own[name] for name in rules.strided if program.language == "cutile"),
    )


def _tolerance(setting: Setting) -> Tolerance | None:
    if not setting:
        return None
    if not isinstance(setting.value, dict):
        return Tolerance(setting.number(), setting.number())
    given = {key: item.number() for key, item in setting.table(("rtol", "atol")).items()}
    return Tolerance(given.get("rtol", 0), given.get("atol", 0))
