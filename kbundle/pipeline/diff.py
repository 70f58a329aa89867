"""`diff`: what changed between two bundles."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kbundle.bundle.reader import Bundle
from kbundle.model.builds import from_nearest
from kbundle.model.candidates import Value, what_varies
from kbundle.model.encoding import compact
from kbundle.model.rules import Rules
from kbundle.model.targets import Target
from kbundle.pipeline import inputs
from kbundle.pipeline.inspection import (
    InspectReport,
    Listed,
    ListedBuilds,
    ListedHostCode,
    Won,
    inspect,
)

_Parts = Sequence[ListedHostCode | ListedBuilds]
_COMPARED = ("registers", "local", "code_bytes")


@dataclass(frozen=True)
class Change:
    old: int
    new: int


@dataclass(frozen=True)
class Recompiled:
    hash: str
    kernel: str
    params: Mapping[str, Value]
    target: Target
    registers: Change
    local: Change
    code_bytes: Change


@dataclass(frozen=True)
class WinnerChange:
    kernel: str
    device: str
    params: Mapping[str, Value]
    bucket: Mapping[str, Value]
    old: Mapping[str, Value] | None
    new: Mapping[str, Value] | None


@dataclass(frozen=True)
class RuleChange:
    kernel: str
    key: str
    old: str
    new: str


@dataclass(frozen=True)
class SizeChange:
    name: str
    old: int | None
    new: int | None
    """The size in bytes in each bundle, or None where that bundle lacks the item."""


@dataclass(frozen=True)
class InputChange:
    name: str
    difference: str
    """How a build that only the new bundle has differs from the nearest in the old."""


@dataclass(frozen=True)
class DiffReport:
    name: str
    bytes: Change
    candidates: Change
    added: list[Listed]
    dropped: list[Listed]
    recompiled: list[Recompiled]
    winners: list[WinnerChange]
    rules: list[RuleChange]
    toolchain: dict[str, list[str | None]]
    """The old and new version of each tool that changed."""
    varying: dict[str, list[str]]
    """For each kernel, the parameters that tell its candidates apart."""
    host_code: list[SizeChange]
    inputs: list[InputChange]
    builds: list[SizeChange]
    """Changes to the builds that ship whole, such as nvcc's."""


def diff(old_path: Path, new_path: Path) -> DiffReport:
    old, new = inspect(old_path), inspect(new_path)
    before, after = _paired(old.candidates, new.candidates), _paired(new.candidates, old.candidates)
    tools = {
        t: [old.toolchain.get(t), new.toolchain.get(t)] for t in {**old.toolchain, **new.toolchain}
    }
    return DiffReport(
        name=new.name,
        bytes=Change(old.bytes, new.bytes),
        candidates=Change(len(before), len(after)),
        added=[item for key, item in after.items() if key not in before],
        dropped=[item for key, item in before.items() if key not in after],
        recompiled=[
            _recompiled(before[key], item)
            for key, item in after.items()
            if key in before and not before[key].is_like(item)
        ],
        winners=_winners(old, new),
        rules=_rules(Bundle(old_path), Bundle(new_path)),
        toolchain={tool: pair for tool, pair in tools.items() if pair[0] != pair[1]},
        varying=what_varies([*old.candidates, *new.candidates]),
        host_code=_sizes(*(_not_whole(report) for report in (old, new))),
        builds=_sizes(old.builds, new.builds),
        inputs=_inputs(Bundle(old_path), Bundle(new_path)),
    )


def _paired(candidates: list[Listed], others: list[Listed]) -> dict[object, Listed]:
    """Key each candidate so that its counterpart among `others` gets the same key.

    The stable hash alone is not enough, since closures from one factory share it.
    """
    unchanged = {(item.hash, item.target, item.identity or item.code) for item in others}
    keyed: dict[object, Listed] = {}
    counts: Counter[object] = Counter()
    for item in candidates:
        same = item.hash, item.target, item.identity or item.code
        counts[key := same if same in unchanged else same[:2]] += 1
        keyed[key, counts[key]] = item
    return keyed


def _recompiled(old: Listed, new: Listed) -> Recompiled:
    changes = (Change(getattr(old, name), getattr(new, name)) for name in _COMPARED)
    return Recompiled(new.hash, new.kernel, new.params, new.target, *changes)


def _rules(old: Bundle, new: Bundle) -> list[RuleChange]:
    def spelled(rules: Rules) -> dict[str, str]:
        keys = {**rules.to_json(), "params": rules.params.choices, "tune": rules.tune.choices}
        keys["multiples"] = rules.multiples
        return {key: json.dumps(value, ensure_ascii=False) for key, value in keys.items()}

    changes = []
    for family in new.families():
        if earlier := old.family(name := family.rules.name):
            then, now = spelled(earlier.rules), spelled(family.rules)
            changes += [RuleChange(name, k, then[k], now[k]) for k in now if then[k] != now[k]]
    return changes


def _not_whole(report: InspectReport) -> list[ListedHostCode]:
    whole = {item.name for item in report.builds}
    return [item for item in report.host_code if item.name not in whole]


def _sizes(old: _Parts, new: _Parts) -> list[SizeChange]:
    before, after = ({item.name: item for item in listed} for listed in (old, new))
    pairs = {name: (before.get(name), after.get(name)) for name in sorted({*before, *after})}
    return [
        SizeChange(name, *(item.bytes if item else None for item in (then, now)))
        for name, (then, now) in pairs.items()
        if not (then and now and then.keys == now.keys)
    ]


def _inputs(old: Bundle, new: Bundle) -> list[InputChange]:
    before, after = inputs.by_name(old), inputs.by_name(new)
    pairs = ((name, facts) for name in sorted(before.keys() & after) for facts in after[name])
    changes = (InputChange(n, from_nearest(before[n], facts, ("old", "new"))) for n, facts in pairs)
    return [change for change in dict.fromkeys(changes) if change.difference]


def _winners(old: InspectReport, new: InspectReport) -> list[WinnerChange]:
    def by_bucket(report: InspectReport) -> dict[tuple[str, str], Won]:
        return {(won.subject, won.device): won for won in report.winners}

    before, after = by_bucket(old), by_bucket(new)
    changes = []
    for key, won in sorted({**before, **after}.items()):
        then, now = before.get(key), after.get(key)
        if not (then and now and compact(then.tune) == compact(now.tune)):
            tunes = then.tune if then else None, now.tune if now else None
            changes.append(WinnerChange(won.kernel, won.device, won.params, won.bucket, *tunes))
    return changes
