"""The recipe as a whole: its top-level keys, devices and workloads, and the files beside it."""

import os
import re
import shlex
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from kbundle.model.candidates import spell
from kbundle.model.devices import Profile, find_device, typical_device
from kbundle.model.encoding import digest
from kbundle.model.errors import RecipeError
from kbundle.model.recipe.kernels import COMPILE_KEYS, KernelSpec, Pending, parse_targets
from kbundle.model.recipe.program import Program
from kbundle.model.recipe.settings import Setting
from kbundle.model.survey import Survey
from kbundle.model.targets import KNOWN_CAPABILITIES, Target, fitting
from kbundle.system.files import read_text

FILE_NAME = "kbundle.toml"
_KEYS = ("name", "targets", "devices", "output", "max_size", "compile", "kernels", "workloads")
_FILE_SAFE = re.compile(r"\w[\w .+-]{0,99}")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmg])(i?))?b?", re.IGNORECASE)


@dataclass(frozen=True)
class Workload:
    name: str
    run: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    timeout: float | None = None
    zeros: bool = False
    """Whether reading a placeholder back gives zeros, instead of raising."""
    from_command: bool = False
    """Whether it was given on the command line, and so runs in the current folder."""

    @property
    def definition(self) -> str:
        """A digest of the keys that bear on what it launches."""
        return digest([self.run, self.env, self.zeros])


@dataclass(frozen=True)
class Recipe:
    path: Path
    name: str
    output: Path
    max_size: int | None
    targets: tuple[Target, ...]
    devices: tuple[Profile, ...]
    """The listed ones, and a typical one for each target that none of those would choose."""
    kernels: Mapping[str, KernelSpec]
    pending: Mapping[str, Pending]
    """Tables that are not in `kernels` until their sources have been surveyed."""
    workloads: Mapping[str, Workload]

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def work_folder(self) -> Path:
        return self.folder / "kbundle-out"

    @property
    def build_path(self) -> Path:
        return self.work_folder / f"{self.name}.all.kbundle"

    @property
    def trace_folder(self) -> Path:
        return self.work_folder / "traces"

    @property
    def tuning_path(self) -> Path:
        return self.folder / "tuning.json"

    @property
    def programs(self) -> dict[str, Program]:
        known = {name: spec.program for name, spec in self.kernels.items()}
        return known | {name: pending.program for name, pending in self.pending.items()}

    def retargeted(self, targets: tuple[Target, ...]) -> "Recipe":
        """The recipe for these targets instead. A kernel that lists its own keeps to those."""
        kernels = {}
        for name, spec in self.kernels.items():
            real = spec.program.real_targets(targets)
            chosen = tuple(t for t in real if t in spec.rules.targets or not spec.own_targets)
            kernels[name] = replace(spec, rules=replace(spec.rules, targets=chosen))
        return replace(self, kernels=kernels, targets=targets)

    def completed(self, surveys: Mapping[str, Survey]) -> "Recipe":
        """The recipe with each surveyed table among its kernels."""
        kernels = dict(self.kernels)
        matched: dict[str, str] = {}
        for name, pending in self.pending.items():
            for kernel, spec in (
                pending.complete(surveys[name]) if name in surveys else {}
            ).items():
                if not pending.program.is_pattern:
                    kernels[kernel] = spec
                elif matched.setdefault(kernel, name) != name:
                    raise pending.table["entry"].error(
                        f"kernels.{matched[kernel]} also matches a kernel named {kernel}. "
                        "Narrow one of the patterns."
                    )
                else:
                    kernels.setdefault(kernel, spec)
        rest = {name: pending for name, pending in self.pending.items() if name not in surveys}
        return replace(self, kernels=kernels, pending=rest)


def read_recipe(location: str | os.PathLike[str]) -> Recipe:
    """Read a recipe, given as its file or its folder. No source file is opened."""
    given = Path(location)
    path = given / FILE_NAME if given.is_dir() else given
    root = Setting(_load(path), str(path))
    root.table(_KEYS)
    root["compile"].table(COMPILE_KEYS)
    name = _file_safe(root["name"], root["name"].text()) if root["name"] else "kernels"
    listed = {_device(item): item for item in root["devices"].items()}
    targets = parse_targets(root["targets"]) or tuple(sorted({Target(d.sm) for d in listed}))
    tables = {
        kernel: Pending.parse(kernel, table, root["compile"], targets)
        for kernel, table in root["kernels"].table().items()
    }
    if not tables:
        raise root.error("no kernels. Add a [kernels.NAME] table with `source` and `entry`.")
    target_sets = sorted({table.targets for table in tables.values()})
    output = root["output"].path() if root["output"] else f"{name}.kbundle"
    recipe = Recipe(
        path=path.absolute(),
        name=name,
        output=path.absolute().parent / output,
        max_size=root["max_size"].convert(parse_size) if root["max_size"] else None,
        targets=tuple(sorted({target for targets in target_sets for target in targets})),
        devices=_cover(listed, target_sets),
        kernels={},
        pending=tables,
        workloads={key: _workload(key, item) for key, item in root["workloads"].table().items()},
    )
    return recipe.completed({k: Survey() for k, table in tables.items() if not table.needs_survey})


def parse_size(spelling: object) -> int:
    """Bytes, from a number or from text such as "512 KiB" or "2 MB". Raises ValueError."""
    if not (match := _SIZE.fullmatch(str(spelling).strip())):
        raise ValueError(f'{spelling!r} is not a size. Write bytes, or text such as "2 MB"')
    power = " kmg".index((match[2] or " ").lower())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def _load(path: Path) -> dict[str, object]:
    text = ""
    try:
        text = read_text(path)
        return tomllib.loads(text)
    except (FileNotFoundError, NotADirectoryError):
        raise RecipeError(
            f"{path}: no such recipe. Name a recipe or its folder, or run `kbundle init`."
        ) from None
    except OSError as error:
        raise RecipeError(f"{path}: cannot read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        if path.suffix == ".kbundle":
            raise RecipeError(f"{path} is a bundle. Name its recipe, or that folder.") from None
        line = error.object[: error.start].count(b"\n") + 1
        raise RecipeError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        number = re.search(r"at line (\d+)", str(error))
        culprit = text.split("\n")[int(number[1]) - 1] if number else ""
        hint = " Write paths with / or in 'single quotes'." if "\\" in culprit else ""
        raise RecipeError(f"{path}: not valid TOML: {error}.{hint}") from None


def _file_safe(setting: Setting, name: str) -> str:
    if not _FILE_SAFE.fullmatch(name):
        raise setting.error(
            f"{name!r} becomes part of a file name. Use letters, digits, '.', '-' and '_'."
        )
    return name


def _device(item: Setting) -> Profile:
    if not isinstance(item.value, dict):
        return item.convert(find_device)
    item.table(("name", "capability", "sm_count", "max_shared"))
    if not item["capability"]:
        raise item["capability"].error('this key is required. Set it to a value such as "8.6".')
    sm = item["capability"].convert(Target.parse).sm
    name = _file_safe(item["name"], item["name"].text())
    profile = Profile.typical(name, sm, item["sm_count"].count())
    if item["max_shared"]:
        return replace(profile, max_shared=item["max_shared"].convert(parse_size))
    return profile


def _cover(
    listed: Mapping[Profile, Setting], target_sets: list[tuple[Target, ...]]
) -> tuple[Profile, ...]:
    devices: dict[str, Profile] = {}
    for device, item in listed.items():
        if not any(fitting(targets, device.sm) for targets in target_sets):
            raise item.error(f"no target runs on {device.id}. Add sm_{device.sm} to `targets`.")
        if devices.setdefault(device.id, device) != device:
            raise item.error(f"two devices are called {device.id}. Rename one.")
    for targets in target_sets:
        for target in targets:
            made = [sm for sm in target.capabilities if sm in (target.sm, *KNOWN_CAPABILITIES)]
            choosers = [sm for sm in made if fitting(targets, sm)[0] == target]
            if choosers and not any(device.sm in choosers for device in devices.values()):
                device = typical_device(choosers[0])
                devices[device.id] = device
    return tuple(devices.values())


def _workload(name: str, table: Setting) -> Workload:
    table.table(("run", "env", "timeout", "readback"))
    run = table["run"]
    if isinstance(run.value, str):
        words = run.convert(shlex.split)
    else:
        words = [w.text() if isinstance(w.value, str) else spell(w.scalar()) for w in run.items()]
    if not words:
        raise run.error('this key is required. Set it to a command: ["python", "workload.py"].')
    env = {
        item.identifier(key): item.text() if isinstance(item.value, str) else spell(item.scalar())
        for key, item in table["env"].table().items()
    }
    return Workload(
        name=_file_safe(table, name),
        run=tuple(words),
        env=env,
        timeout=table["timeout"].number() or None if table["timeout"] else None,
        zeros=bool(table["readback"]) and table["readback"].choice(("error", "zeros")) == "zeros",
    )
