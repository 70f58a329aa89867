"""A dry run of PyTorch: a program that says "cuda" runs with no GPU, and sees a chosen device.

Its "cuda" tensors are host tensors whose storage carries a note. Small operations on real values
are computed. The rest give only a shape, over memory that is never touched, and their values are
*made up*. Importing this package does not import torch.
"""

import re
from functools import partial

from kbundle.dryrun import errors
from kbundle.dryrun.errors import listeners
from kbundle.dryrun.imitation.blocks import note_write
from kbundle.hooks.watching import after_import
from kbundle.model.devices import Profile
from kbundle.model.errors import DryRunError

__all__ = ["install", "listeners", "note_write"]

_OLDEST = (2, 11)


def install(profile: Profile, *, zeros: bool) -> None:
    """Start the dry run, on every thread and for the rest of the process. Call it once.

    With `zeros`, a made-up value reads as zero. Without, reading one raises `DryRunError`.
    """
    import torch

    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST:
        raise DryRunError(
            f"A dry run supports torch {_OLDEST[0]}.{_OLDEST[1]} and later, and this is "
            f"{torch.__version__}. Upgrade it, or run `kbundle replay --on-device`."
        )
    from kbundle.dryrun.imitation import (
        autocast,
        calls,
        classes,
        composites,
        device,
        distributed,
        generators,
        operators,
        overrides,
        shapes,
        storages,
        streams,
        tensors,
        threads,
    )

    errors.reads_zeros = zeros
    cuda_build = torch.backends.cuda.is_built()
    device.install(profile)
    composites.install(profile)
    overrides.install(cuda_build=cuda_build)
    classes.install()
    streams.install()
    generators.install()
    storages.install()
    tensors.install()
    autocast.install()
    shapes.install()
    calls.install()
    distributed.install()
    threads.install(calls.CallMode(), operators.OperatorMode())
    after_import("torch._dynamo", partial(_install_tracing, profile))
    after_import("torch._inductor.compile_fx", _install_lowering)


def _install_tracing(profile: Profile) -> None:
    from kbundle.dryrun.imitation import dynamo, fake_attention, fake_backward, fakes

    fakes.install()
    fake_backward.install()
    fake_attention.install(profile.sm)
    dynamo.install()


def _install_lowering() -> None:
    from kbundle.dryrun.imitation import lowering

    lowering.install()
