"""Imports a winner from a Kernel Tuner cache file."""

import json
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kbundle.model.candidates import Value, describe, spell
from kbundle.model.devices import Profile, find_device
from kbundle.model.encoding import reading_record, typed
from kbundle.model.errors import RecordError, UsageError, listing, suggestion
from kbundle.model.rules import Rules
from kbundle.model.targets import fitting
from kbundle.system.files import read_text
from kbundle.tuning.records import Result, Timing


@dataclass(frozen=True)
class Import:
    """A cache file, and the kernel, bucket and device that its measurements are for."""

    file: Path
    kernel: str
    bucket: Sequence[str] = ()
    params: Mapping[str, str] | None = None
    renames: Mapping[str, str] | None = None
    """Maps the cache's name for a parameter to the recipe's name."""
    device: str | None = None


@dataclass(frozen=True)
class _Measured:
    values: dict[str, Any]
    time_us: float
    spread_us: float | None


def best_of(request: Import, rules: Rules, known: Sequence[Profile]) -> tuple[Result, str | None]:
    """Return a result for the file's fastest configuration that the recipe also has.

    The second value describes a faster configuration that the recipe lacks, or is None.
    """
    if not rules.tune.names:
        raise UsageError(
            f"kernels.{rules.name} has no `tune` parameters, so it has no winner.",
            "List the measured parameters in its `tune`, or name another kernel with --kernel.",
        )
    name, measured = _read(request.file, request.renames or {})
    if not measured:
        raise RecordError(
            f"{request.file} has no configuration with a `time`.", "Finish a run first."
        )
    device = _device(request.device or name, known)
    if not (targets := fitting(rules.targets, device.sm)):
        raise UsageError(
            f"No target of {rules.name} runs on {device.id}.", f"Add sm_{device.sm} to `targets`."
        )
    fixed = request.params or {}
    for key, text in fixed.items():
        measured = [m for m in measured if key not in m.values or _same(m.values[key], text)]
        if not measured:
            raise UsageError(
                f"--param: {request.file} measured nothing with {key}={text}.",
                f"Give a value of {key} that the file has.",
            )
    _check_names(request, rules, measured)
    params = {name: _param(rules, name, fixed, measured) for name in rules.params.names}
    timings: dict[int, Timing] = {}
    measured.sort(key=lambda item: item.time_us)
    for item in measured:
        tune = {n: _declared(rules, n, item.values.get(n)) for n in rules.tune.names}
        values = {name: value for name, value in tune.items() if value is not None}
        ordinal = rules.ordinal({**params, **values})
        if ordinal is not None and rules.declares(ordinal, targets[0]):
            timings.setdefault(ordinal, Timing(values, item.time_us, item.spread_us))
    if not timings:
        raise RecordError(
            f"{request.file}: none of its successful configurations is a candidate of "
            f"{rules.name}.",
            "Add their values to `tune`.",
        )
    winner, *others = timings.values()
    default = next(rules.declared(rules.combination(next(iter(timings))), targets[0]))
    result = Result(
        kernel=rules.name,
        device=device,
        target=targets[0],
        params=params,
        tune_by=rules.bucket_names,
        bucket=_bucket(rules, request.bucket),
        winner=winner,
        runner_up=others[0] if others else None,
        default=timings.get(default),
    )
    return result, describe(measured[0].values) if measured[0].time_us < winner.time_us else None


def _read(path: Path, renames: Mapping[str, str]) -> tuple[str, list[_Measured]]:
    with reading_record(
        path, "Kernel Tuner cache", "Name the file given to tune_kernel as `cache`."
    ):
        text = read_text(path).strip()
        try:
            data = json.loads(text)
        except ValueError:
            # A session that was cut short leaves its last two braces off.
            data = json.loads(text.removesuffix(",") + "}}")
        measured = []
        for entry in data["cache"].values():
            time = entry.get("time")
            if "__error__" in entry or type(time) not in (int, float) or not 0 < time < math.inf:
                continue
            values = {renames.get(key, key): entry[key] for key in data["tune_params_keys"]}
            spread = None
            if len(times := entry.get("times") or ()) > 1:
                low, _, high = statistics.quantiles(times, method="inclusive")
                spread = round(500 * (high - low), 3)
            measured.append(_Measured(values, round(1000 * time, 3), spread))
        return typed(data["device_name"], str), measured


def _device(name: str, known: Sequence[Profile]) -> Profile:
    with suppress(StopIteration):
        return next(device for device in known if name in (device.name, device.id))
    try:
        return find_device(name)
    except ValueError:
        raise UsageError(
            f"There is no profile of {name!r}.",
            "Name the most similar card with --device, or describe this one in the recipe's "
            "`devices`.",
        ) from None


def _check_names(request: Import, rules: Rules, measured: list[_Measured]) -> None:
    theirs = list(measured[0].values)
    for name in rules.tune.names:
        if name not in theirs and len(rules.tune.choices[name]) > 1:
            raise UsageError(
                f"{request.file} does not tune {name}; it has {listing(theirs)}.",
                f"Say which one that is with --rename THEIRS={name}.",
            )
    for name in theirs:
        if name not in rules.tune.names and len({str(m.values[name]) for m in measured}) > 1:
            raise UsageError(
                f"{request.file} has several values of {name}, which {rules.name} does not tune.",
                f"Pick one with --param {name}=VALUE.",
            )
    for name in request.params or ():
        if name not in (names := [*rules.params.names, *theirs]):
            raise UsageError(f"--param: unknown parameter {name!r}.", suggestion(name, names))


def _param(rules: Rules, name: str, fixed: Mapping[str, str], measured: list[_Measured]) -> Value:
    given = fixed.get(name, measured[0].values.get(name))
    if (value := _declared(rules, name, given)) is None:
        choices = listing(map(spell, rules.params.choices[name]))
        raise UsageError(
            f"The measurements name no {name} that {rules.name} has.",
            f"Say which {name} was measured with --param {name}=VALUE: {choices}.",
        )
    return value


def _declared(rules: Rules, name: str, given: Any) -> Value | None:
    """Return the recipe's value that equals `given`. If none is given, a sole choice is taken."""
    choices = rules.space.choices[name]
    if given is None:
        return choices[0] if len(choices) == 1 else None
    return next((choice for choice in choices if _same(choice, given)), None)


def _same(one: Any, other: Any) -> bool:
    return bool(_literal(spell(one)) == _literal(spell(other)))


def _literal(text: str) -> Value:
    for parse in (int, float):
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := parse(text)):
                return number
    return {"true": True, "false": False}.get(text.lower(), text)


def _bucket(rules: Rules, given: Sequence[str]) -> tuple[Value, ...]:
    words = [word.strip() for text in given for word in text.split(",") if word.strip()]
    values, keys = tuple(map(_literal, words)), rules.bucket_names
    # `n=1024` would otherwise pass as text, and name a bucket that no call is ever in.
    if len(values) != len(keys) or any("=" in word for word in words):
        raise UsageError(
            f"--bucket does not match the `tune_by` of {rules.name}.",
            f"Give just the values of {', '.join(keys)}."
            if keys
            else "Leave --bucket out, since the kernel has no `tune_by`.",
        )
    for key, value in zip(keys, values, strict=True):
        power = type(value) is int and value.bit_count() == 1
        if re.fullmatch(r"pow2\([^()]*\)", key) and not power:
            raise UsageError(
                f"--bucket: {describe({key: value})} is not a power of two.", "Round it up."
            )
    return values
