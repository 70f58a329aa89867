"""Compares the releases of the JITs that a bundle was made with, and those that are installed."""

from collections.abc import Iterator

from kbundle.bundle.reader import Bundle
from kbundle.hooks.table import JITS
from kbundle.model.errors import KernelMissingError
from kbundle.system.versions import ABSENT, installed_version

_FIX = "Install that one, or run `kbundle ship` with this one."


def why_other_version(bundle: Bundle, jit: str) -> KernelMissingError | None:
    """Of a JIT that compiles. Under any other release, none of its kernels is served."""
    title, found = JITS[jit].title, installed_version(*JITS[jit].distributions)
    if (built := bundle.origin.toolchain.get(jit, found)) == found:
        return None
    return KernelMissingError(
        f"{bundle.label} was compiled by {title} {built}, and this is {title} {found}.\n", _FIX
    )


def other_versions(bundle: Bundle) -> Iterator[KernelMissingError]:
    """Of the JITs that are installed. A program need not use all that its bundle has."""
    used = (name for name in JITS if name in bundle.origin.toolchain)
    here = (name for name in used if installed_version(*JITS[name].distributions) != ABSENT)
    return filter(None, (why_other_version(bundle, name) for name in here))


def other_release(bundle: Bundle, jit: str) -> str | None:
    """Of any JIT that the workloads used. Under another, a program may ask for other kernels."""
    replayed = bundle.capture.releases.get(jit, ()) if bundle.capture else ()
    found = installed_version(*JITS[jit].distributions) if replayed else ABSENT
    # What follows a plus names the index or the CUDA that the same release was built for.
    if found == ABSENT or found.partition("+")[0] in {own.partition("+")[0] for own in replayed}:
        return None
    shipped = " and ".join(replayed)
    return f"the release of {JITS[jit].title} differs (shipped {shipped}, now {found})"


def why_other_release(bundle: Bundle, jit: str) -> KernelMissingError | None:
    difference = other_release(bundle, jit)
    cause = f"{bundle.label} may lack this program's kernels: {difference}.\n"
    return KernelMissingError(cause, _FIX) if difference else None


def makers_of(jit: str, kernel: str) -> list[str]:
    """The rows whose release shapes a kernel: the one that compiles it, and those above that."""
    rows = JITS.items()
    return [n for n, row in rows if jit in (n, row.compiles_with) and kernel.startswith(row.prefix)]
