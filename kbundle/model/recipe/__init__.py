"""`kbundle.toml`, validated once. Past this package nothing re-checks a recipe."""

from kbundle.model.recipe.kernels import KernelSpec, Pending, Tolerance
from kbundle.model.recipe.parser import Recipe, Workload, read_recipe
from kbundle.model.recipe.program import Program

__all__ = [
    "KernelSpec",
    "Pending",
    "Program",
    "Recipe",
    "Tolerance",
    "Workload",
    "read_recipe",
]
