"""`init`: writes a recipe that captures a program, or the quickstart project."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kbundle.model.devices import find_device
from kbundle.model.errors import UsageError, listing
from kbundle.system.files import write_file

_FILES = ("kbundle.toml", "kernels.cu", "workload.py")
# A wheel carries the files beside this module. A checkout has its one copy among the recipes.
_HOMES = (Path(__file__).with_name("quickstart"), Path(__file__).parents[2] / "recipes/quickstart")
_RECIPE = """\
name = {name}
devices = {devices}

[capture]
skip = []         # Kernels to leave to their JIT, such as "vendor.debug.*".
untuned = "all"   # Ship every config of an untuned autotuner, or only the "first".
generic = false   # Also ship code that serves any value of an integer.

[workloads.main]
run = {run}
{gpus}\
# readback = "zeros"   # If the program reads results, and no launch depends on them.
"""


@dataclass(frozen=True)
class InitReport:
    folder: Path
    files: list[Path]


def init(
    folder: Path, devices: Sequence[str] = (), command: Sequence[str] = (), gpus: int = 1
) -> InitReport:
    """With a `command`, a recipe that captures it. Otherwise the quickstart."""
    if command:
        contents = {_FILES[0]: _capturing(folder, devices, command, gpus).encode()}
    elif devices or gpus > 1:
        flag = "--device" if devices else "--gpus"
        raise UsageError(f"{flag} is for a program to capture.", "Give its command after `--`.")
    else:
        home = next(home for home in _HOMES if home.is_dir())
        contents = {name: (home / name).read_bytes() for name in _FILES}
    files = [folder / name for name in contents]
    if taken := [str(file) for file in files if file.exists() or file.is_symlink()]:
        raise UsageError(
            f"Already there: {listing(taken)}. Nothing was written; name a new folder."
        )
    for file in files:
        write_file(file, contents[file.name])
    return InitReport(folder, files)


def _capturing(folder: Path, devices: Sequence[str], command: Sequence[str], gpus: int) -> str:
    if not devices:
        raise UsageError(
            "Name each GPU to ship for with --device, as in --device a100 --device h100."
        )
    try:
        # A target such as sm_90 stays as it was given: it stands for a typical card.
        names = {find_device(device): device for device in devices}.values()
    except ValueError as error:
        raise UsageError(f"--device: {error}") from None
    name = re.sub(r"[^\w.+-]+", "-", folder.resolve().name).lstrip(".+-")[:100] or "app"
    several = f"gpus = {gpus}   # How many of each device the dry run has.\n" if gpus > 1 else ""
    return _RECIPE.format(
        name=_quoted(name), devices=_list(names), run=_list(command), gpus=several
    )


def _list(words: Iterable[str]) -> str:
    return f"[{', '.join(map(_quoted, words))}]"


def _quoted(text: str) -> str:
    """JSON's strings are TOML's too, but for DEL and for bytes that are not UTF-8."""
    if re.search("[\ud800-\udfff]", text):
        raise UsageError(f"{text!r} is not UTF-8, which a recipe must be.", "Rename it.")
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
