"""Compares a choice with what a kernel's rules and winners would have preferred."""

from kbundle.model.catalog import Family, candidate_key
from kbundle.model.errors import Error
from kbundle.runtime.dispatch.choice import Choice
from kbundle.runtime.dispatch.preferences import Preferences
from kbundle.runtime.dispatch.sizing import geometry_of


def passed_over(family: Family, choice: Choice) -> dict[str, str] | None:
    """Return a description of each candidate that `family` prefers to the chosen one, by key.

    The result is None if `family` would not take the chosen candidate at all.
    """
    preferences, rules = Preferences(family, choice.request), family.rules
    if not choice.exact:
        preferences = preferences.within(choice.catalog)
    earlier: dict[str, str] = {}
    if preferences.combination is None:
        return None
    chosen = choice.variant.target, rules.ordinal(choice.variant.candidate.params)
    for target in preferences.targets:
        for ordinal in preferences.ordered(target, rules.declared(preferences.combination, target)):
            if (target, ordinal) == chosen:
                return earlier
            candidate = rules.candidate(ordinal)
            earlier[candidate_key(candidate, target)] = f"{candidate} for {target}"
    return None


def how_choice_differs(today: Family, shipped: Family, choice: Choice) -> str | None:
    """Describe how the current recipe and tuning would serve the call differently, if at all."""
    variant, request = choice.variant, choice.request
    try:
        ordinal, earlier = today.rules.ordinal(variant.candidate.params), passed_over(today, choice)
        if ordinal is None or earlier is None:
            return "today's recipe does not allow that"
        for key, better in earlier.items():
            if key not in shipped.exemptions.unusable_candidates:
                return f"today's recipe and tuning choose {better}"
        values = Preferences(today, request).values(ordinal)
        geometry = geometry_of(today.rules, request.overrides, values, variant.function)
    except Error as error:
        return f"today's recipe reads other things of it ({error})"
    then, now = choice.geometry._asdict(), geometry._asdict()
    changes = [f"{key} {now[key]}, not {then[key]}" for key in now if now[key] != then[key]]
    return f"today's recipe launches it with {changes[0]}" if changes else None
