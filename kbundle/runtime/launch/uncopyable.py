"""Refuses copies of what stands for loaded code and packed addresses."""

from typing import NoReturn

from kbundle.model.errors import ArgumentError


class Uncopyable:
    """A copy would have the original's handles, and nothing to keep them valid."""

    __slots__ = ()

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(
            f"A kbundle.{type(self).__name__} cannot be pickled or copied, since it stands for "
            "code that this process has loaded. Share it, or call `kbundle.load` again."
        )
