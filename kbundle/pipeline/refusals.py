"""Names a dry run's refusals, and fails a workload that caught one which it does not tolerate.

A program that catches a refusal takes a fallback, so on a GPU it may launch other kernels.
"""

import json
import re
import shlex
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from kbundle.model.recipe import Workload
from kbundle.model.warning import warning
from kbundle.recording.journal import Entries, of_kind

NAMES = {
    "reads a value that the dry run made up": "readback",
    "read a kernel's result": "readback",
    "give torch.compile a value that it made up": "readback-in-compile",
    "the dry run cannot stand in for it": "no-stand-in",
    "meets another's": "mismatched-collective",
    "ended without its part in this": "ended-rank",
    "did not come to this": "late-rank",
    "give that attribute of a cuDNN graph": "cudnn-attribute",
    "give that attribute of a kernel": "kernel-attribute",
    "give that attribute of a pointer": "pointer-attribute",
    "put a host function in a graph": "graph-host-function",
    "list a graph's nodes": "graph-nodes",
    "tell how many blocks share an SM": "occupancy",
    " without torch": "without-torch",
    "call an entry point that cuda.h does not declare": "undeclared-entry-point",
    "run NVIDIA's own": "real-runtime",
    "let Inductor choose between kernels by timing them": "inductor-timing",
}
"""Each refusal's name, by words of its message. Recipes hold the names, so those never change."""
_NAMED_AFTER = {
    r"cannot call (\w+)[.,]": "{}",
    r"cannot compile with Inductor's `([\w.]+)`": "inductor-{}",
    r"cannot run (?:\S*/)?(\S+), which has NVIDIA's own CUDA runtime": "static-runtime-{}",
}


def name_of(message: str) -> str:
    """Return the name of the refusal with this message.

    A refusal that no table lists is named by the first words of what the dry run cannot do.
    """
    for pattern, name in _NAMED_AFTER.items():
        if match := re.search(pattern, message):
            return name.format(match[1])
    if known := next((name for words, name in NAMES.items() if words in message), None):
        return known
    what = re.split(r"[.,] ", message.split("cannot ", 1)[-1])[0].replace("'s", "")
    words = (word for word in re.findall(r"\w+", what) if word not in ("a", "an", "the", "that"))
    return "-".join([*words][:4])


def verdict(workload: Workload, entries: Entries) -> tuple[str, str] | None:
    """Return a cause and a fix if the workload caught a refusal that it does not tolerate.

    The cause continues a sentence that starts with the workload's name.
    """
    caught = _caught(workload, entries)
    if not (names := [name for name in caught if not _matches(name, workload.tolerate)]):
        return None
    if workload.from_command:
        how = "give " + shlex.join(word for name in names for word in ("--tolerate", name))
    else:
        line = json.dumps([*workload.tolerate, *names], ensure_ascii=False)
        how = f"put this in the workload's table:\n  tolerate = {line}"
    return (
        f"caught {'a refusal' if len(names) == 1 else 'refusals'} of the dry run and went on, so "
        "on a GPU it may launch other kernels:\n"
        + "".join(f"  {name}: {caught[name]}\n" for name in names),
        f"If it launches the same either way, {how}",
    )


def notes(runs: Iterable[tuple[Workload, Entries]]) -> Iterator[str]:
    """Name the entries of `tolerate` that matched nothing in any of these dry runs."""
    caught: dict[tuple[str, str], bool] = {}
    for workload, entries in runs:
        names = _caught(workload, entries)
        for pattern in workload.tolerate:
            key = workload.name, pattern
            caught[key] = caught.get(key) or any(_matches(name, [pattern]) for name in names)
    for name, pattern in (key for key, has_matched in caught.items() if not has_matched):
        text = f"Workload {name} tolerates {pattern!r}, which matches no refusal that it met."
        yield warning("unused-tolerate", text)


def _caught(workload: Workload, entries: Entries) -> dict[str, str]:
    """Return one message for each refusal that the workload met, by the refusal's name."""
    messages = sorted({entry["text"] for entry in of_kind("refused", entries)}, reverse=True)
    found = {name_of(message): message for message in messages}
    if workload.ready:  # The ranks of a server that is told to stop do not end together.
        found.pop("ended-rank", None)
    return dict(sorted(found.items()))


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
