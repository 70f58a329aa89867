"""A recipe, with the providers of its kernels and its tuning."""

from collections.abc import Iterable
from functools import cache, cached_property, partial

from kbundle.bundle.reader import Bundle
from kbundle.model.devices import Profile
from kbundle.model.recipe import ParsedRecipe
from kbundle.providers.kinds import PROVIDERS
from kbundle.providers.provider import Provider
from kbundle.tuning.records import Result, read_results
from kbundle.tuning.usable import Tuning


class Project:
    def __init__(self, recipe: ParsedRecipe, shipped: Bundle | None = None) -> None:
        self.recipe, self._results = recipe, cache(partial(read_results, recipe.tuning_path))
        self._every_kind = [kind(recipe, self._results, shipped) for kind in PROVIDERS]
        self.providers = [provider for provider in self._every_kind if provider.is_used]

    @classmethod
    def built(
        cls, recipe: ParsedRecipe, shipped: Bundle | None = None, *, retuning: bool = False
    ) -> "Project":
        """Return a project whose workloads can run on the `shipped` bundle, or on the build."""
        project = cls(recipe, shipped)
        for provider in project.providers:
            provider.require_built()
        if not retuning:
            project.tuning.require_present(recipe.tuning_path)
        return project

    def owner(self, jit: str | None) -> Provider:
        return next(provider for provider in self._every_kind if provider.owns(jit))

    def judge(self, results: Iterable[Result]) -> Tuning:
        return Tuning.of(results, lambda result: self.owner(result.jit).judge(result))

    @cached_property
    def tuning(self) -> Tuning:
        return self.judge(self._results())

    @cached_property
    def devices(self) -> list[Profile]:
        """The devices that a dry run covers."""
        # A tuned device that equals one of the recipe's lacks its `memory`.
        listed = {device: device for device in self.recipe.devices}
        found = {d.id: listed.get(d, d) for provider in self.providers for d in provider.devices}
        return list(found.values())
