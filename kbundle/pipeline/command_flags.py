"""The flags that stand for a workload's keys when it is a command given after `--`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from kbundle.model.recipe import Workload

_READBACK = re.compile(r'\b([Ss])et readback = "zeros"(?: on the workload)?')
_KEY = re.compile(r"(?:\b[Tt]he workload's )?`(readback|gpus|env|writes|tolerate)`")


@dataclass(frozen=True)
class CommandFlags:
    """The values of `--readback`, `--gpus` and `--env`, where they were given."""

    readback: str | None = None
    gpus: int | None = None
    env: Mapping[str, str] = field(default_factory=dict)

    @property
    def given(self) -> list[str]:
        """The names of the flags that were given, without their dashes."""
        return [name for name, value in vars(self).items() if value]

    def applied_to(self, workload: Workload) -> Workload:
        return replace(workload, zeros=self.readback == "zeros", gpus=self.gpus or 1, env=self.env)


NO_FLAGS = CommandFlags()


def flags_of(workload: Workload) -> tuple[str, ...]:
    """Return the `--gpus` and `--env` flags that give a command this workload's settings."""
    gpus = ["--gpus", str(workload.gpus)] if workload.gpus > 1 else []
    variables = (("--env", f"{name}={value}") for name, value in sorted(workload.env.items()))
    return (*gpus, *(word for pair in variables for word in pair))


def advising_flags(message: str) -> str:
    """Reword one of kbundle's messages so that it names each flag in place of its recipe key.

    Those messages come from many layers of a workload's processes, some written in C, and none
    of them knows how the workload was given.
    """
    return _KEY.sub(r"`--\1`", advising_readback_flag(message))


def advising_readback_flag(line: str) -> str:
    """Reword only the advice to set `readback`. This is safe on a program's own output."""
    return _READBACK.sub(lambda m: f"{'Pass' if m[1] == 'S' else 'pass'} `--readback zeros`", line)
