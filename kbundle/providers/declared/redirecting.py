"""Tells whether the bundle or recipe that a workload opens is the one being replayed."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from kbundle.bundle.opening import file_name, open_bundle
from kbundle.model.errors import BundleError, RecipeError
from kbundle.model.recipe import DEFAULT_NAME
from kbundle.recording.session import Session


def is_own_bundle(session: Session, source: Any) -> bool:
    """Whether `source` is the recipe's output, which need not exist yet, or a copy of it."""
    if isinstance(source, str | os.PathLike):
        if os.path.realpath(source) in map(os.path.realpath, session.outputs):
            return True
        if _belongs_to_another(session, Path(os.path.realpath(source))):
            return False
    same_file_name = file_name(source) in map(os.path.basename, session.outputs)
    try:
        bundle = open_bundle(source, None)
        kernels = bundle.kernels()
    except BundleError:
        return same_file_name
    if bundle.name == session.name != DEFAULT_NAME:
        return True
    is_namesake = same_file_name or bundle.name == session.name
    own = session.providers["declared"]
    if not (is_namesake and own["patterns"]):
        return is_namesake and not own["families"].keys().isdisjoint(kernels)
    served = open_bundle(session.bundle, None)
    return any(k in own["families"] or served.family(k) for k in kernels)


def is_own_recipe(session: Session, path: Path, name: str) -> bool:
    return os.path.realpath(path) == session.recipe or name == session.name != DEFAULT_NAME


def _belongs_to_another(session: Session, bundle: Path) -> bool:
    """Whether a different recipe, in a folder above `bundle`, has it as its output."""
    from kbundle.compiler.recipes import read_recipe

    for path in (path for folder in bundle.parents for path in folder.glob("*.toml")):
        with suppress(RecipeError):
            recipe = read_recipe(path)
            if bundle in (recipe.output.resolve(), recipe.build_path.resolve()):
                return not is_own_recipe(session, path, recipe.name)
    return False
