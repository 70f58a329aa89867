"""One process's view of `tuning.json`: it holds races, saves each winner, and tells of both."""

import json
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kbundle.model.captured import TuningKey
from kbundle.model.devices import Profile
from kbundle.model.recipe import Recipe, Tolerance
from kbundle.runtime.devices import driver
from kbundle.tuning.limits import Limits
from kbundle.tuning.quarantine import Quarantine
from kbundle.tuning.records import (
    Disqualified,
    Result,
    Timing,
    describe_bucket,
    read_results,
    result_key,
    update_results,
)
from kbundle.tuning.timed_race import E, Entrant, TimedRace

EVENTS = "events.jsonl"
Report = Callable[[dict[str, Any]], None]
"""Takes an event: `begun`, `status`, `won`, `note` or `poisoned`."""


@dataclass(frozen=True)
class Settings:
    tuning_file: str
    work_folder: str
    compiler: str
    tolerances: Mapping[str, Tolerance]
    limits: Limits = field(default_factory=Limits)
    redo: tuple[str, ...] = ()
    """The keys of results to race again, however current they are."""

    @classmethod
    def of(cls, recipe: Recipe, toolchain: Mapping[str, str]) -> "Settings":
        tools = (f"{tool} {version}" for tool, version in sorted(toolchain.items()))
        tolerances = {name: k.tolerance for name, k in recipe.kernels.items() if k.tolerance}
        return cls(str(recipe.tuning_path), str(recipe.work_folder), ", ".join(tools), tolerances)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Any) -> "Settings":
        tolerances = {name: Tolerance(**fields) for name, fields in data["tolerances"].items()}
        return cls(**{**data, "tolerances": tolerances, "limits": Limits(**data["limits"])})


def report_to_file(folder: Path) -> Report:
    def report(event: dict[str, Any]) -> None:
        with (folder / EVENTS).open("ab", buffering=0) as file:
            file.write(json.dumps(event).encode() + b"\n")
        if event["event"] == "poisoned":
            # The command restarts the workload. Until it noticed, this one would only print errors.
            os._exit(1)

    return report


def report_as_warnings(event: dict[str, Any]) -> None:
    if event["event"] in ("poisoned", "note"):
        poisoned = event["event"] == "poisoned"
        fix = " The next run of this program leaves it out." if poisoned else ""
        warnings.warn(f"kbundle: {event['subject']}: {event['text']}{fix}", stacklevel=1)


class Ledger:
    def __init__(
        self,
        settings: Settings,
        report: Report,
        on_change: Callable[[set[str]], None] = lambda kernels: None,
    ) -> None:
        self.settings, self._report, self._on_change = settings, report, on_change
        self._path = Path(settings.tuning_file)
        self.results = {result.key: result for result in read_results(self._path)}
        self._subject = ""
        self._quarantine: Quarantine

    def open(self, key: TuningKey, device: Profile) -> Result | None:
        """Turn to a bucket, and return its result, unless that is to be raced again."""
        self._subject = describe_bucket(key.kernel, key.params, key.values)
        name = result_key(key.kernel, device, key.params, key.tune_by, key.bucket)
        # Another process of the workload may have raced it since this one started.
        if name not in self.results:
            self._learn(read_results(self._path))
        return None if name in self.settings.redo else self.results.get(name)

    def decide(
        self,
        key: TuningKey,
        race: TimedRace[E],
        entrants: list[E],
        *,
        space: str,
        compiler: str,
        source: str | None = None,
    ) -> E | None:
        """Race those that are not in quarantine, and save the winner."""
        folder, device = Path(self.settings.work_folder), race.gpu.profile
        self._quarantine = Quarantine(folder, device)
        self.tell("begun", f"{len(entrants)} candidate{'s' * (len(entrants) > 1)}")
        barred = {item: reason for item in entrants if (reason := self._quarantine.reason(item))}
        ranking = race.run([item for item in entrants if item not in barred])
        barred |= race.disqualified
        if not ranking:
            first = barred[entrants[0]].rstrip(".")
            self.tell("note", f"stays untuned, since every candidate is out. The first {first}.")
            return None
        timings = {e: Timing(e.tune, round(s.time, 3), round(s.spread, 3)) for e, s in ranking}
        best, *others = timings
        result = Result(
            **vars(key),
            device=device,
            target=best.variant.target,
            winner=timings[best],
            runner_up=timings[others[0]] if others else None,
            default=timings.get(entrants[0]),
            driver="CUDA {}.{}".format(*driver.version()),
            compiler=compiler,
            code=best.variant.function.code,
            space=space,
            disqualified=tuple(Disqualified(e.tune, barred[e]) for e in entrants if e in barred),
            unreached=race.unreached,
            identity=best.variant.function.identity or None,
            source=source,
        )
        update_results(self._path, folder, lambda old: [*old, result])
        self._learn([result])
        self.tell("won", "", result=result.to_json())
        for doubt in race.doubts(len(ranking)):
            self.tell("note", doubt)
        return best

    def put_off(self) -> None:
        self.tell("note", "not raced during a graph capture. Call it once beforehand.")

    def status(self, text: str) -> None:
        self.tell("status", text)

    def poisoned(self, entrant: Entrant, reason: str) -> None:
        self._quarantine.admit(entrant, reason)
        self.tell("poisoned", f"{entrant.variant.candidate} {reason.rstrip('.')}.")

    def tell(self, event: str, text: str, **more: Any) -> None:
        self._report({"event": event, "subject": self._subject, "text": text, **more})

    def _learn(self, results: list[Result]) -> None:
        fresh = [result for result in results if self.results.get(result.key) != result]
        self.results = self.results | {result.key: result for result in fresh}
        self._on_change({result.kernel for result in fresh})
