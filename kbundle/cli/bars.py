"""Progress on a terminal."""

from typing import Self

from rich import progress as rich
from rich.console import Console
from rich.table import Column

from kbundle.cli.text import printable
from kbundle.system.progress import Progress


class BarProgress(Progress):
    def __init__(self) -> None:
        status = Column(no_wrap=True, overflow="ellipsis", ratio=1)
        self._display = rich.Progress(
            rich.SpinnerColumn(),
            rich.TextColumn("{task.description}", markup=False),
            rich.BarColumn(bar_width=24),
            rich.MofNCompleteColumn(),
            rich.TimeElapsedColumn(),
            rich.TextColumn("{task.fields[status]}", "dim", markup=False, table_column=status),
            console=Console(stderr=True),
            transient=True,
            expand=True,
            redirect_stdout=False,
        )
        self._task: rich.TaskID | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._task is not None:
            self._display.stop()

    def begin(self, title: str, total: int) -> None:
        if self._task is not None:
            self._display.remove_task(self._task)
        self._task = self._display.add_task(title, total=total, status="")
        self._display.start()

    def advance(self, done: int = 1) -> None:
        if self._task is not None:
            self._display.advance(self._task, done)

    def status(self, text: str) -> None:
        if self._task is not None:
            self._display.update(self._task, status=printable(text))

    def log(self, line: str) -> None:
        self._display.console.out(printable(line), highlight=False)
