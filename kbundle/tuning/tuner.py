"""Runs a race for each key that lacks a winner, saves it in `tuning.json`, and reports progress."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kbundle.model.candidates import describe_bucket
from kbundle.model.devices import Profile
from kbundle.model.encoding import compact
from kbundle.model.recipe import RecipeBase
from kbundle.model.records import Record
from kbundle.model.winners import TuningKey
from kbundle.recording.session import Session
from kbundle.runtime.devices import driver
from kbundle.runtime.launch import uses
from kbundle.system.frames import warn
from kbundle.system.locks import Lock, once
from kbundle.tuning.limits import Limits
from kbundle.tuning.quarantine import Quarantine
from kbundle.tuning.records import (
    Disqualified,
    Result,
    Timing,
    read_results,
    result_key,
    update_results,
)
from kbundle.tuning.timed_race import E, RaceCandidate, TimedRace

EVENTS = "events.jsonl"
Report = Callable[[dict[str, Any]], None]
"""A function that takes an event: `begun`, `status`, `won`, `note` or `poisoned`.

A `note` is a warning, and has the warning's `name`.
"""


@dataclass(frozen=True)
class Settings(Record):
    tuning_file: str
    work_folder: str
    limits: Limits = field(default_factory=Limits)
    redo: tuple[str, ...] = ()
    """The keys of results to race again, even if they are up to date."""

    @classmethod
    def of(cls, recipe: RecipeBase) -> "Settings":
        return cls(str(recipe.tuning_path), str(recipe.work_folder))


@once
def session_tuner(session: Session) -> "Tuner":
    """Return the tuner that all races share in a workload's process under `kbundle tune`."""
    return Tuner(Settings.from_json(session.tuning), _report_to_file(Path(session.folder)))


def _report_to_file(folder: Path) -> Report:
    def report(event: dict[str, Any]) -> None:
        with (folder / EVENTS).open("ab", buffering=0) as file:
            file.write(json.dumps(event).encode() + b"\n")
        if event["event"] == "poisoned":
            # `kbundle tune` restarts the workload. Until it noticed, this process would only print
            # errors.
            os._exit(1)

    return report


def report_as_warnings(event: dict[str, Any]) -> None:
    text = f"{event['subject']}: {event['text']}"
    if event["event"] == "poisoned":
        warn("candidate-quarantined", f"{text} The next run of this program leaves it out.")
    elif event["event"] == "note":
        warn(event["name"], text)


class Tuner:
    def __init__(self, settings: Settings, report: Report) -> None:
        self.settings, self._report = settings, report
        self._path = Path(settings.tuning_file)
        self.results = {result.key: result for result in read_results(self._path)}
        self.listeners: list[Callable[[set[str]], None]] = []
        """Each is called with the names of the kernels whose results have changed."""
        self._lock = Lock()
        self._subject = ""
        self._quarantine: Quarantine

    def settle(self, race: TimedRace[E]) -> Result | None:
        """Return the recorded result for a race's key if it is up to date, or else run the race.

        The result is None if the race cannot be run now, or if no candidate qualifies.
        """
        key, name = race.key, result_key(race.key, race.gpu.profile)
        with self._lock:
            self._subject = describe_bucket(key.kernel, key.params, key.values)
            # Another process of the workload may have raced it since this one started.
            if name not in self.results:
                self._learn(read_results(self._path))
            result = None if name in self.settings.redo else self.results.get(name)
            result = result if result and race.winner_is_current(result) else None
            if result and result.space in (None, race.space):
                return result
            if race.gpu.in_stream_capture(race.stream):
                self.warn(
                    "race-skipped", "not raced during a graph capture. Call it once beforehand."
                )
                return None
            return (
                self._decide(race, contenders, result)
                if (contenders := race.contenders())
                else None
            )

    def _decide(self, race: TimedRace[E], valid: list[E], earlier: Result | None) -> Result | None:
        """Race the candidates that are neither quarantined nor beaten, and save the winner."""
        contenders, beaten = _still_to_race(valid, earlier)
        folder, device = Path(self.settings.work_folder), race.gpu.profile
        self._quarantine = Quarantine(folder, device)
        self.tell("begun", f"{len(contenders)} candidate{'s' * (len(contenders) > 1)}")
        excluded = {
            item: reason for item in contenders if (reason := self._quarantine.reason(item))
        }
        with uses.muted():
            ranking = race.run([item for item in contenders if item not in excluded])
        excluded |= race.disqualified
        if not ranking:
            first = excluded[contenders[0]].rstrip(".")
            self.warn(
                "all-disqualified",
                f"stays untuned, since every candidate is disqualified. The first {first}.",
            )
            return None
        timings = {e: Timing(e.tune, round(s.time, 3), round(s.spread, 3)) for e, s in ranking}
        best, *others = timings
        lost = {compact(contender.tune) for contender in beaten}
        before = (earlier.runner_up, earlier.default) if earlier else ()
        known = [*timings.values(), *(t for t in before if t and compact(t.tune) in lost)]
        out = (
            [item for item in earlier.disqualified if compact(item.tune) in lost] if earlier else []
        )
        made = best.variant.specialization
        result = Result(
            **vars(race.key),
            device=device,
            target=best.variant.target,
            winner=timings[best],
            runner_up=next(iter(known[1:]), None),
            default=next((t for t in known if compact(t.tune) == compact(valid[0].tune)), None),
            driver="CUDA {}.{}".format(*driver.version()),
            compiler=race.compiler,
            code=best.variant.function.code,
            space=race.space,
            disqualified=(
                *out,
                *(Disqualified(e.tune, excluded[e]) for e in contenders if e in excluded),
            ),
            unreached=race.unreached,
            identity=best.variant.function.identity or None,
            definitions=made.definitions.digest if made else None,
            jit=made.jit if made else None,
            beaten=" ".join(sorted(e.digest for e in (*beaten, *others, *excluded))),
        )
        self.save(result)
        race.warn_of_risks(len(ranking))
        return result

    def decided(self, key: TuningKey, device: Profile) -> Result | None:
        """Return a JIT's recorded decision, or None if the JIT must time it now."""
        with self._lock:
            if (name := result_key(key, device)) not in self.results:
                self._learn(read_results(self._path))
            if name in self.settings.redo or name not in self.results:
                self._subject = describe_bucket(key.kernel, key.params, key.values)
                self.tell("begun", "timed by its JIT")
                return None
            return self.results[name]

    def save(self, result: Result) -> None:
        update_results(self._path, Path(self.settings.work_folder), lambda old: [*old, result])
        self.settings = replace(self.settings, redo=tuple({*self.settings.redo} - {result.key}))
        self._learn([result])
        self.tell("won", "", result=result.to_json())

    def status(self, text: str) -> None:
        self.tell("status", text)

    def warn(self, name: str, text: str) -> None:
        self.tell("note", text, name=name)

    def poisoned(self, contender: RaceCandidate, reason: str) -> None:
        self._quarantine.add(contender, reason)
        self.tell("poisoned", f"{contender.variant.candidate} {reason.rstrip('.')}.")

    def tell(self, event: str, text: str, **more: Any) -> None:
        self._report({"event": event, "subject": self._subject, "text": text, **more})

    def _learn(self, results: list[Result]) -> None:
        fresh = [result for result in results if self.results.get(result.key) != result]
        self.results = self.results | {result.key: result for result in fresh}
        for listener in self.listeners:
            listener({result.kernel for result in fresh})


def _still_to_race(valid: list[E], earlier: Result | None) -> tuple[list[E], list[E]]:
    """Split the candidates into those to race, and those that the earlier winner has beaten.

    The earlier winner races first, so that its output is the reference.
    """
    config = compact(earlier.winner.tune) if earlier and earlier.beaten else None
    if not (earlier and (winner := [e for e in valid if compact(e.tune) == config])):
        return valid, []
    lost, others = set(earlier.beaten.split()), [e for e in valid if e not in winner]
    new = [contender for contender in others if contender.digest not in lost]
    return [*winner, *new], [contender for contender in others if contender.digest in lost]
