"""Explains why a request has no candidate."""

import itertools
from collections.abc import Iterable

from kbundle.model.candidates import Candidate, abridged, encode, what_varies
from kbundle.model.catalog import Catalog
from kbundle.model.devices import Profile
from kbundle.model.errors import KernelMissingError, NoTargetError, listing
from kbundle.model.targets import Target, capability
from kbundle.runtime.dispatch.preferences import Preferences

_SHIP = "Launch it in a workload or add it to `keep`, then run `kbundle ship`."


def no_target(
    subject: str, targets: Iterable[Target], device: Profile, key: str = "`targets`"
) -> NoTargetError:
    """Return the error for a device that none of `targets` runs on."""
    reasons = "; ".join(target.requirement() for target in sorted(targets))
    return NoTargetError(
        f"{subject} for {device.name} (capability {capability(device.sm)}): {reasons}.\n",
        f"Add sm_{device.sm} to {key}, then run `kbundle ship`.",
    )


def missing(catalog: Catalog, preferences: Preferences, refusals: list[str]) -> KernelMissingError:
    """Return the error for a request with no candidate. `refusals` has why some cannot run."""
    rules, device = preferences.rules, preferences.request.device
    if not rules.targets and catalog.family(rules.name):
        return KernelMissingError(
            f"{catalog.label} has {rules.name} for no target.",
            "Run `kbundle build` without --target.",
        )
    if not rules.targets:
        return KernelMissingError(f"{catalog.label} has no kernel named {rules.name!r}.", _SHIP)
    if not preferences.targets:
        return no_target(f"{catalog.label} has no {rules.name}", rules.targets, device)
    target, params = preferences.targets[0], {**preferences.params, **preferences.pinned}
    everything = catalog.ordinals(rules.name, target, range(rules.space.size))
    combinations = dict.fromkeys(map(rules.combination, itertools.islice(everything, 100_000)))
    shipped = [rules.params.values(number) for number in combinations]
    varying = what_varies(Candidate("", item) for item in (params, *shipped))[""]
    asked = abridged(params, varying)
    wanted = f"{rules.name} with {asked}" if asked else rules.name
    subject = f"{catalog.label} has no {wanted} for {target}"
    present = list(itertools.islice(catalog.ordinals(rules.name, target, preferences.span), 1000))
    declared = preferences.combination is not None and all(
        encode(value) in map(encode, rules.tune.choices.get(name, ()))
        for name, value in preferences.pinned.items()
    )
    fix = _SHIP if declared else f"Add that value to kernels.{rules.name}. {_SHIP}"
    if not shipped and declared and preferences.family.recorded is None:
        fix = "Run `kbundle build`, which shows what it rejects and why."
    if not present:
        has = listing(_grouped(abridged(item, varying)) for item in shipped)
        return KernelMissingError(f"{subject} (it has {has or 'none'}).\n", fix)
    for ordinal in present:
        if reason := preferences.why_excluded(ordinal):
            refusals.append(f"{rules.label(ordinal)}: {reason}")
    facts = ", ".join(f"{name}={value}" for name, value in preferences.request.facts.items())
    lines = [f"\n  {refusal.removeprefix(': ')}" for refusal in refusals[:6]]
    if len(refusals) > 6:
        lines.append(f"\n  and {len(refusals) - 6} more")
    where = f"{device.name} ({facts})" if facts else device.name
    if declared and (preferences.family.recorded is None or not _any_allowed(preferences, target)):
        fix = f"Change the call, or give kernels.{rules.name} a candidate that fits it."
    return KernelMissingError(
        f"{subject} that can run this call on {where}:{''.join(lines)}\n", fix
    )


def _any_allowed(preferences: Preferences, target: Target) -> bool:
    """Whether the recipe has a candidate for this call, so that shipping more could help.

    A large space is not searched, and is assumed to have one.
    """
    if preferences.combination is None or preferences.rules.tune.size > 1000:
        return True
    return any(
        True
        for _ in preferences.allowed(preferences.rules.declared(preferences.combination, target))
    )


def _grouped(params: str) -> str:
    """Put several parameters in parentheses, so that they read as one item of a list."""
    return f"({params})" if ", " in params else params
