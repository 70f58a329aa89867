"""Names the card to add to a recipe, when a GPU is not one that a bundle was replayed for.

A target is not enough for captured kernels: Inductor's, for example, depend on the SM count.
"""

import json

from kbundle.bundle.reader import Bundle
from kbundle.model.devices import BUILT_IN, Profile
from kbundle.model.errors import NoTargetError, listing
from kbundle.model.targets import capability, fitting
from kbundle.runtime.dispatch.errors import no_target


def why_not_replayed(bundle: Bundle, device: Profile) -> str | None:
    """Say how to add a device that the bundle was not replayed for.

    Return None if it was replayed for it, captures nothing, or does not list its devices.
    """
    devices = sorted(bundle.capture.devices if bundle.capture else (), key=lambda d: d.name)
    if not devices or device in devices:
        return None
    return (
        f"{bundle.label} was replayed for {listing(map(_described, devices))}, and on "
        f"{_described(device)} a program may ask for other kernels.\n"
        f"Add {recipe_entry(device)} to `devices`, then run `kbundle ship`."
    )


def why_no_target(subject: str, bundle: Bundle, device: Profile) -> NoTargetError | None:
    targets = bundle.capture.targets if bundle.capture else frozenset()
    if fitting(targets, device.sm):
        return None
    return no_target(subject, targets, device, f"`devices` as {recipe_entry(device)}")


def recipe_entry(device: Profile) -> str:
    """Return the entry of `devices` for exactly this device.

    A built-in name is not always enough: a slice of a card may have its name and fewer SMs.
    """
    if BUILT_IN.get(device.id) == device:
        return f'"{device.id}"'
    name, (kib, odd) = json.dumps(device.name), divmod(device.max_shared, 1024)
    shared = device.max_shared if odd else f'"{kib} KiB"'
    return (
        f'{{ name = {name}, capability = "{capability(device.sm)}", '
        f"sm_count = {device.sm_count}, max_shared = {shared} }}"
    )


def _described(device: Profile) -> str:
    return f"{device.name} ({device.sm_count} SMs)"
