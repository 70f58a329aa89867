"""A recipe together with its build and its tuning, checked to belong together."""

import io
from dataclasses import dataclass, replace

from kbundle.bundle.format import Origin
from kbundle.bundle.reader import Bundle
from kbundle.bundle.writer import Contents, write_bundle
from kbundle.model.catalog import Exemptions, Family, candidate_key
from kbundle.model.devices import Profile, typical_device
from kbundle.model.encoding import digest
from kbundle.model.errors import BundleError, StaleError
from kbundle.model.recipe import ParsedRecipe, Recipe
from kbundle.model.targets import fitting
from kbundle.pipeline.freshness import change_since
from kbundle.recording.traces import DispatchDigest
from kbundle.tuning.records import Tuning, read_results


@dataclass(frozen=True)
class Project:
    recipe: Recipe
    bundle: Bundle
    tuning: Tuning
    families: dict[str, Family]
    """Today's rules and winners."""

    @classmethod
    def built(cls, parsed: ParsedRecipe, *, retuning: bool = False) -> "Project":
        """With the all-candidates bundle, which must be up to date."""
        if not parsed.declares_kernels:
            return cls.unbuilt(parsed.complete({}))
        path = parsed.build_path
        if not path.exists():
            raise StaleError(f"{path} does not exist. Run `kbundle build` first.")
        try:
            bundle = Bundle(path)
            origin = bundle.origin
        except BundleError as error:
            cause = str(error).rpartition(". ")[0]
            raise type(error)(f"{cause}. Run `kbundle build` to make it again.") from None
        recipe = parsed.complete(origin.source_info)
        new_tables = parsed.source_dependent.keys() - origin.source_info.keys()
        if change := change_since(recipe, origin.inputs, new_tables):
            raise StaleError(f"{path} is out of date: {change}. Run `kbundle build`.")
        project = cls._assemble(recipe, bundle, {f.rules.name: f for f in bundle.families()})
        if not retuning:
            project.tuning.require_present(recipe.tuning_path)
        return project

    @classmethod
    def unbuilt(cls, recipe: Recipe) -> "Project":
        """Enough for captured kernels, whose replay comes before their build."""
        write_bundle(file := io.BytesIO(), Contents(recipe.name, False, Origin({}), (), (), (), ()))
        return cls._assemble(recipe, Bundle(file.getvalue()), {})

    @classmethod
    def shipped(cls, parsed: ParsedRecipe) -> "Project":
        """With the pruned bundle. Neither sources nor work files are needed."""
        if not parsed.output.exists():
            raise StaleError(f"{parsed.output} does not exist. Run `kbundle ship` first.")
        bundle = Bundle(parsed.output)
        recipe = parsed.complete(bundle.origin.source_info)
        families = {name: Family(spec.rules) for name, spec in recipe.kernels.items()}
        if recipe.tuning_path.exists():
            project = cls._assemble(recipe, bundle, families)
            project.tuning.require_present(recipe.tuning_path)
            return project
        # The bundle's own winners stand in for the file, where the rules still number them alike.
        for old in bundle.families():
            if (new := families.get(old.rules.name)) and _same_numbering(old, new):
                families[old.rules.name] = Family(new.rules, old.winners)
        return cls(recipe, bundle, Tuning(), families)

    @classmethod
    def _assemble(cls, recipe: Recipe, bundle: Bundle, bare: dict[str, Family]) -> "Project":
        rules = {name: family.rules for name, family in bare.items()}
        tuning = Tuning.of(read_results(recipe.tuning_path), rules, recipe.capture)
        families = {
            name: Family(family.rules, tuple(tuning.winners.get(name, ())), built=family.built)
            for name, family in bare.items()
        }
        return cls(recipe, bundle, tuning, families)

    def dispatch_digest(
        self, kernel: str, device: Profile, exemptions: Exemptions
    ) -> DispatchDigest:
        """What a kernel's choices on `device` rest on today."""
        family, unusable = self.families[kernel], exemptions.unusable_candidates
        obstacles = [
            (name, function.static_shared, function.max_threads, -(-function.registers // 8))
            for variant in (self.bundle.variants(kernel) if unusable else ())
            for name, function in [
                (candidate_key(variant.candidate, variant.target), variant.function)
            ]
            if name in unusable
        ]
        found = DispatchDigest.of(family.rules, family.winners, device)
        return replace(found, exemptions=exemptions, obstacles=digest(sorted(obstacles)))

    @property
    def devices(self) -> list[Profile]:
        """What a dry run covers: the recipe's devices and the tuned ones, if a target fits them."""
        targets = {target for family in self.families.values() for target in family.rules.targets}
        tuned = [winner.device for family in self.families.values() for winner in family.winners]
        known = {device.id: device for device in (*self.recipe.devices, *tuned)}.values()
        runnable = [device for device in known if fitting(targets, device.sm)]
        if self.recipe.capture:
            tuned = [winner.device for winner in self.tuning.captured_winners]
            covered = {device.sm for device in self.recipe.devices}
            runnable += [*self.recipe.devices, *(d for d in tuned if d.sm in covered)]
            return list({device.id: device for device in runnable}.values())
        return runnable or list(dict.fromkeys(typical_device(t.sm) for t in sorted(targets)))


def _same_numbering(one: Family, other: Family) -> bool:
    spaces = (repr(family.rules.space.to_json()) for family in (one, other))
    return len(set(spaces)) == 1 and one.rules.tune_by == other.rules.tune_by
