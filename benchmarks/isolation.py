"""What it costs to keep a dry run from changing files, at each level and beside a large home."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.report import Row, best_of, duration
from kbundle.isolation import starting
from kbundle.system.processes import ProcessGroup
from tests.isolation.machines import on

MACHINES = {
    "full": "overlay, as root",
    "full+user": "overlay, as a user",
    "docker+user": "Landlock",
}
TARGET = 0.05


def run() -> Iterator[Row]:
    for files in (0, 100_000):
        with tempfile.TemporaryDirectory() as home:
            os.chmod(home, 0o777)
            for number in range(files):
                (folder := Path(home, f".cache{number % 1000}")).mkdir(exist_ok=True)
                (folder / str(number)).touch()
            for machine, level in MACHINES.items():
                command = on(machine, sys.executable, "-m", __name__, home)
                plain, isolated = map(float, subprocess.check_output(command).split())
                what = f"Start and end a workload, {level}, {files:,} files at home"
                times, added = (duration(plain), duration(isolated)), isolated - plain
                target = f"under {duration(TARGET)} more"
                yield Row(what, *times, f"{duration(added)} more", target, added < TARGET)


def _run_nothing(home: str, writes: list[Path]) -> None:
    with ProcessGroup() as group:
        environment = os.environ | {"HOME": home}
        process, level = starting.start(group, ["true"], writes, cwd=Path(home), env=environment)
        process.wait()
        level.close()


if __name__ == "__main__":
    print(*best_of(20, *(partial(_run_nothing, sys.argv[1], w) for w in ([Path("/")], []))))
