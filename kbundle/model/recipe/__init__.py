"""`kbundle.toml`, validated once. Past this package nothing re-checks a recipe."""

from kbundle.model.recipe.kernels import KernelSpec, KernelTable, Tolerance
from kbundle.model.recipe.language import Language
from kbundle.model.recipe.parser import DEFAULT_NAME, is_combining, parse_recipe
from kbundle.model.recipe.program import Program
from kbundle.model.recipe.stages import ParsedRecipe, Recipe, RecipeBase, Workload

__all__ = [
    "DEFAULT_NAME",
    "KernelSpec",
    "KernelTable",
    "Language",
    "ParsedRecipe",
    "Program",
    "Recipe",
    "RecipeBase",
    "Tolerance",
    "Workload",
    "is_combining",
    "parse_recipe",
]
