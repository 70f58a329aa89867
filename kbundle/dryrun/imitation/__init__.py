"""The dry run for where the stand-in libraries cannot be used: it imitates CUDA in Python.

Its "cuda" tensors are host tensors whose storage carries a note. Small operations on real values
are computed. The rest give only a shape, over memory that is never touched, and their values are
*made up*. Importing this package does not import torch.
"""

from functools import partial

from kbundle.dryrun.imitation.blocks import note_pointer
from kbundle.hooks.watching import after_import
from kbundle.model.devices import Profile

__all__ = ["install", "note_pointer"]


def install(profile: Profile) -> None:
    """Start the dry run, on every thread and for the rest of the process. Call it once."""
    import torch

    from kbundle.dryrun.imitation import (
        autocast,
        calls,
        classes,
        composites,
        device,
        distributed,
        generators,
        layouts,
        operators,
        overrides,
        storages,
        streams,
        tensors,
        threads,
    )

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
    layouts.install()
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
