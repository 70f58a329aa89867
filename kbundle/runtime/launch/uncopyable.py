"""Refuses to copy or pickle objects that refer to loaded code and packed addresses."""

from typing import NoReturn

from kbundle.model.errors import ArgumentError


class Uncopyable:
    """Raises when copied, since a copy would have the handles but nothing to keep them valid."""

    __slots__ = ()

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(
            f"A kbundle.{type(self).__name__} cannot be pickled or copied, since it stands for "
            "code that this process has loaded.",
            "Share it, or call `kbundle.load` again.",
        )
