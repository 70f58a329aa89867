"""`init`: writes the quickstart project."""

from dataclasses import dataclass
from pathlib import Path

from kbundle.model.errors import UsageError, listing
from kbundle.system.files import write_file

_FILES = ("kbundle.toml", "kernels.cu", "workload.py")
# A wheel carries the files beside this module. A checkout has its one copy among the recipes.
_HOMES = (Path(__file__).with_name("quickstart"), Path(__file__).parents[2] / "recipes/quickstart")


@dataclass(frozen=True)
class InitReport:
    folder: Path
    files: list[Path]


def init(folder: Path) -> InitReport:
    files = [folder / name for name in _FILES]
    if taken := [str(file) for file in files if file.exists() or file.is_symlink()]:
        raise UsageError(
            f"Already there: {listing(taken)}. Nothing was written; name a new folder."
        )
    home = next(home for home in _HOMES if home.is_dir())
    for file in files:
        write_file(file, (home / file.name).read_bytes())
    return InitReport(folder, files)
