"""How a long job tells whoever is watching how it is going. This base tells nobody."""


class Progress:
    def begin(self, title: str, total: int) -> None:
        """A step starts, and the one before it is over."""

    def advance(self, done: int = 1) -> None:
        pass

    def status(self, text: str) -> None:
        """What is happening just now. The next status replaces it."""

    def log(self, line: str) -> None:
        """A line worth keeping."""


SILENT = Progress()
