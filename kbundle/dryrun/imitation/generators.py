"""Random numbers on "cuda". They are the host's kind, but drawing them leaves the host's alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from kbundle.dryrun.imitation.classes import stand_in
from kbundle.dryrun.imitation.placement import CUDA
from kbundle.dryrun.imitation.tables import MAY_LACK
from kbundle.hooks.patching import patch


class Generator(torch._C.Generator):  # type: ignore[misc]
    device = CUDA
    _offset = 0

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> "Generator":
        self._offset = offset
        return self

    def graphsafe_get_state(self) -> "Generator":
        return self

    def graphsafe_set_state(self, other: Any) -> Any:
        return self.set_state(other.get_state())

    def clone_state(self) -> Any:
        return Generator().set_state(self.get_state())


_default = Generator()


def install() -> None:
    patch(torch, Generator=stand_in(torch._C.Generator, Generator, default="cpu"))
    patch(torch.cuda, default_generators=(_default,))
    patch(torch._C, MAY_LACK, _accelerator_getDefaultGenerator=lambda index: _default)


@contextmanager
def drawing_from_cuda() -> Iterator[None]:
    """Many operators take no generator, so the host's borrows the state of this one."""
    host = torch.default_generator
    saved = host.get_state()
    host.set_state(_default.get_state())
    try:
        yield
    finally:
        _default.set_state(host.get_state())
        host.set_state(saved)
