"""Says how a call that a bundle cannot serve differs from the nearest candidate that it has."""

from kbundle.bundle.reader import Bundle
from kbundle.model.builds import from_nearest, labels
from kbundle.model.candidates import describe, describe_only, differing
from kbundle.model.captured import answers_alike
from kbundle.model.devices import Profile
from kbundle.model.errors import KernelMissingError
from kbundle.model.specializations import Specialization
from kbundle.model.targets import Target
from kbundle.providers.captured.other_cards import recipe_entry, why_not_replayed


def no_kernel(bundle: Bundle, kernel: str, target: Target, device: Profile) -> KernelMissingError:
    fix = "Launch it in a workload or add it to `skip`, then run `kbundle ship`."
    return _on(device, bundle, f"has no {kernel} for {target}", fix)


def other_candidate(
    bundle: Bundle, wanted: Specialization, nearest: Specialization, device: Profile
) -> KernelMissingError:
    kernel, asked, shipped = wanted.kernel, wanted.candidate.params, nearest.candidate.params
    if names := [] if nearest.serves(wanted) else differing(asked, shipped):
        cause = (
            f"has no {kernel} with {describe_only(asked, names)} for {nearest.target} "
            f"(the nearest has {describe_only(shipped, names)})"
        )
        fix = "Launch it in a workload, or give the miss log to `kbundle prune --trace`."
    elif nearest.definitions.digest != wanted.definitions.digest:
        cause = f"{bundle.label} has {kernel} from other source: {_edit(bundle, wanted)}.\n"
        return KernelMissingError(cause, "Run `kbundle ship`.")
    elif not answers_alike(nearest, device):
        cause = (
            f"has {kernel} for a device with {describe(nearest.asked)}, which it asked about as it "
            "compiled"
        )
        fix = f"Add {recipe_entry(device)} to `devices`, then run `kbundle ship`."
    else:
        cause, fix = f"has {kernel} from another assembler", "Run `kbundle ship` with this one."
    return _on(device, bundle, cause, fix)


def other_code(bundle: Bundle, kernel: str, objection: str) -> KernelMissingError:
    return KernelMissingError(
        f"{bundle.label} has other code for {kernel} than its JIT would make here: {objection}.\n",
        "Undo that, or add the kernel to `skip` and run `kbundle ship`.",
    )


def _edit(bundle: Bundle, wanted: Specialization) -> str:
    from kbundle.providers.captured.jobs import backend_of  # Slow, and only a miss needs it.

    now = labels(backend_of(wanted.jit).inputs(wanted.definitions))
    shipped = bundle.inputs(wanted.jit, wanted.kernel).values()
    return from_nearest(shipped, now) or "the bundle does not record which part differs"


def _on(device: Profile, bundle: Bundle, cause: str, fix: str) -> KernelMissingError:
    """Make the error. On a card that was not replayed, the fix is to add that card instead."""
    return KernelMissingError(f"{bundle.label} {cause}.\n", why_not_replayed(bundle, device) or fix)
