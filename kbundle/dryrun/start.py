"""Starts the dry run of torch in this process. Importing this module does not import torch."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from kbundle.dryrun import errors, libraries, management
from kbundle.dryrun.building import CannotBuild
from kbundle.hooks.patching import require
from kbundle.hooks.table import JITS
from kbundle.model.devices import Profile
from kbundle.model.errors import DryRunError
from kbundle.runtime.devices import dry
from kbundle.system.versions import release

PRIVATE_NAMES = (
    "torch._C.DisableTorchFunction",
    "torch._C._dispatch_get_registrations_for_dispatch_key",
    "torch._guards.TracingContext.try_get",
    "torch.library._impls",
)
"""The private names of torch's that the dry run needs."""
NCCL_PRIVATE_NAMES = (
    "torch.distributed.ProcessGroup._get_backend",
    "torch.distributed.ProcessGroupNCCL.Options._timeout",
    "torch.distributed.ProcessGroupNCCL._comm_ptr",
    "torch.distributed.distributed_c10d._world",
)
"""The further private names that the dry run needs of a torch built with NCCL."""

_TOO_LATE = CannotBuild(
    "torch was imported before kbundle could start", "Remove the .pth file that imports it"
)


@dataclass
class DryRun:
    """The dry run of torch. Once started, it applies to every thread until the process ends."""

    profile: Profile
    gpus: int
    zeros: bool
    """Whether a made-up value reads as zero. If not, reading one raises `DryRunError`."""
    shared: Path
    """A folder that every rank is given."""
    load_error: CannotBuild | None = _TOO_LATE
    """Why the stand-in libraries are not loaded, or None once they are."""

    def before_torch(self) -> None:
        """Load the stand-in libraries, unless an earlier call has."""
        if not self.load_error:
            return
        spec = sys.modules["torch"].__spec__ if "torch" in sys.modules else find_spec("torch")
        assert spec is not None
        folder = Path(spec.origin or "").parent
        try:
            if not (folder / "lib/libtorch_cuda.so").exists():
                raise CannotBuild("the torch that is installed is not a CUDA build")
            libraries.load_driver(self.profile, self.gpus)
            management.load(self.profile, self.gpus)
            libraries.load_for(folder)
        except CannotBuild as reason:
            self.load_error = reason
        else:
            self.load_error = None

    def after_torch(self) -> Callable[[int, bool], None] | None:
        """Patch torch for the dry run. Without stand-ins, make it stop at its first use of CUDA.

        Returns the callback for each pointer that a kernel gets and whether it is const, or None if
        there are no stand-ins.
        """
        version, oldest = sys.modules["torch"].__version__, JITS["inductor"].oldest
        if release(version) < release(oldest):
            raise DryRunError(
                f"A dry run supports torch {oldest} and later, and this is {version}.",
                "Upgrade it, or run `kbundle replay --on-device`.",
            )
        errors.reads_zeros = self.zeros
        if self.load_error:
            from kbundle.dryrun import refusal

            refusal.install(self.load_error, self.gpus)
            return None
        require(*PRIVATE_NAMES)
        if hasattr(sys.modules["torch"].distributed, "ProcessGroupNCCL"):
            require(*NCCL_PRIVATE_NAMES)
        from kbundle.dryrun import values

        values.install(self.shared)
        dry.tensor_addresses[:] = [range(1 << 64)]
        return values.note_pointer
