"""Reads `kbundle.toml`. No source file is opened, and no compiler is loaded."""

import os
import re
import tomllib
from pathlib import Path

from kbundle.compiler.languages import LANGUAGES
from kbundle.model.errors import RecipeError
from kbundle.model.recipe import ParsedRecipe, parse_recipe
from kbundle.system.files import read_fix, read_text

FILE_NAME = "kbundle.toml"


def read_recipe(location: str | os.PathLike[str]) -> ParsedRecipe:
    """Read a recipe, given as its file or its folder."""
    given = Path(location)
    path = given / FILE_NAME if given.is_dir() else given
    return parse_recipe(_load(path), path, LANGUAGES)


def _load(path: Path) -> dict[str, object]:
    text = ""
    try:
        text = read_text(path)
        return tomllib.loads(text)
    except (FileNotFoundError, NotADirectoryError):
        raise RecipeError(
            f"{path}: no such recipe.", "Name a recipe or its folder, or run `kbundle init`."
        ) from None
    except OSError as error:
        raise RecipeError(f"{path}: cannot read: {error.strerror}.", read_fix(error)) from None
    except UnicodeDecodeError as error:
        if path.suffix == ".kbundle":
            raise RecipeError(f"{path} is a bundle.", "Name its recipe instead.") from None
        line = error.object[: error.start].count(b"\n") + 1
        raise RecipeError(f"{path}: line {line} is not UTF-8.", "Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        number = re.search(r"at line (\d+)", str(error))
        culprit = text.split("\n")[int(number[1]) - 1] if number else ""
        fix = f"Correct the syntax of line {number[1]}." if number else "Correct the file's syntax."
        if "\\" in culprit:
            fix = "Write paths with / or in 'single quotes'."
        raise RecipeError(f"{path}: not valid TOML: {error}.", fix) from None
