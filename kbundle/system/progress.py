"""Defines how a long job reports its progress. The base class reports nothing."""


class Progress:
    def begin(self, title: str, total: int) -> None:
        """Start a step of `total` items, which ends the previous step."""

    def advance(self, done: int = 1) -> None:
        pass

    def status(self, text: str) -> None:
        """Show what is happening now. The next status replaces this one."""

    def log(self, line: str) -> None:
        """Show a line that stays, unlike a status."""


SILENT = Progress()
