"""Parses the recipe as a whole: its top-level keys, devices and workloads."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from kbundle.model.candidates import spell
from kbundle.model.captured import CaptureSettings
from kbundle.model.devices import MOST_GPUS, Profile, find_device, typical_device
from kbundle.model.recipe.kernels import COMPILE_KEYS, KernelTable, parse_targets
from kbundle.model.recipe.language import Language
from kbundle.model.recipe.settings import Setting
from kbundle.model.recipe.stages import ParsedRecipe, Workload
from kbundle.model.sizes import parse_size
from kbundle.model.source_info import SourceInfo
from kbundle.model.targets import KNOWN_CAPABILITIES, Target, fitting

_KEYS = (
    "name",
    "targets",
    "devices",
    "output",
    "max_size",
    "miss_logs",
    "compile",
    "capture",
    "kernels",
    "workloads",
)
_WORKLOAD_KEYS = (
    "run",
    "env",
    "timeout",
    "readback",
    "gpus",
    "writes",
    "ready",
    "drive",
    "tolerate",
)
_LOCAL_URL = re.compile(
    r"http://(localhost|127(\.(25[0-5]|2[0-4]\d|1?\d?\d)){3}|\[::1\])(:(?P<port>\d{1,5}))?(/[!-~]*)?",
    re.ASCII,
)
_READY_FIX = 'Give what answers 200 once the server is up, such as "http://127.0.0.1:8000/health".'
DEFAULT_NAME = "kernels"
_FILE_SAFE = re.compile(r"\w[\w .+-]{0,99}")
_MOST_MEMORY_GIB = 4096


def parse_recipe(
    document: dict[str, object], path: Path, languages: Mapping[str, Language]
) -> ParsedRecipe:
    """Validate the TOML that was read from `path`. The first of `languages` is the default."""
    root = Setting(document, str(path))
    root.table(_KEYS)
    root["compile"].table(COMPILE_KEYS)
    name = _file_safe(root["name"], root["name"].text()) if root["name"] else DEFAULT_NAME
    listed = _listed_devices(root["devices"])
    targets = parse_targets(root["targets"]) or tuple(sorted({Target(d.sm) for d in listed}))
    tables = {
        kernel: KernelTable.parse(kernel, table, root["compile"], targets, languages)
        for kernel, table in root["kernels"].table().items()
    }
    capture = _capture(root["capture"]) if root["capture"] else None
    if not (tables or capture):
        raise root.error(
            "no kernels.",
            "Add a [kernels.NAME] table with `source` and `entry`, or a [capture] table to take "
            "the kernels that the workloads' JITs compile.",
        )
    target_sets = sorted({table.targets for table in tables.values()})
    if capture:
        if not targets:
            raise root["devices"].error(
                "capture needs this key.", 'List GPUs, as in ["a100", "h100"].'
            )
        for device, item in listed.items():
            if not fitting(targets, device.sm):
                raise item.error(
                    f"no target runs on {device.id}.", f"Add sm_{device.sm} to `targets`."
                )
        # A JIT compiles for the very capability that it finds.
        capabilities = {target.sm for target in targets} | {device.sm for device in listed}
        target_sets.append(tuple(map(Target.native, sorted(capabilities))))
    output = root["output"].path() if root["output"] else f"{name}.kbundle"
    return ParsedRecipe(
        path=path.absolute(),
        name=name,
        output=path.absolute().parent / output,
        max_size=root["max_size"].convert(parse_size) if root["max_size"] else None,
        targets=tuple(sorted({target for targets in target_sets for target in targets})),
        devices=_covering_devices(listed, target_sets),
        workloads={key: _workload(key, item) for key, item in root["workloads"].table().items()},
        capture=capture,
        miss_logs=tuple(item.path() for item in root["miss_logs"].items()),
        self_contained={
            key: table.complete(SourceInfo())
            for key, table in tables.items()
            if not table.needs_source_info
        },
        source_dependent={key: table for key, table in tables.items() if table.needs_source_info},
    )


def _capture(table: Setting) -> CaptureSettings:
    table.table(("skip", "untuned", "generic", "host_code"))
    generic = table["generic"]
    if not (everything := generic.value == "all") and generic and type(generic.value) is not bool:
        raise generic.error(f"unknown value {generic.value!r:.60}.", 'Write true, false or "all".')
    return CaptureSettings(
        skip=tuple(item.line() for item in table["skip"].items()),
        untuned=table["untuned"].choice(("all", "first")) if table["untuned"] else "all",
        generic=everything or generic.flag(),
        generic_pointers=everything,
        host_code=table["host_code"].flag(),
    )


def is_combining(character: str) -> bool:
    """Whether a character is an accent or vowel sign that belongs to the letter before it."""
    return unicodedata.category(character).startswith("M")


def _file_safe(setting: Setting, name: str) -> str:
    # The name is not normalised, since a program opens the bundle by the bytes that it was given.
    as_letters = name[:1] + "".join("a" if is_combining(c) else c for c in name[1:])
    if not _FILE_SAFE.fullmatch(as_letters):
        raise setting.error(
            f"{name!r} becomes part of a file name.", "Use letters, digits, '.', '-' and '_'."
        )
    return name


def _listed_devices(setting: Setting) -> dict[Profile, Setting]:
    listed, by_id = dict[Profile, Setting](), dict[str, Profile]()
    for item in setting.items():
        device = _device(item)
        if vars(by_id.setdefault(device.id, device)) != vars(device):
            raise item.error(f"two devices are called {device.id}.", "Rename one.")
        listed[device] = item
    return listed


def _device(item: Setting) -> Profile:
    if not isinstance(item.value, dict):
        return item.convert(find_device)
    item.table(("name", "capability", "sm_count", "max_shared", "memory"))
    if not item["capability"]:
        raise item["capability"].error("this key is required.", 'Set it to a value such as "8.6".')
    sm = item["capability"].convert(Target.parse).sm
    profile = Profile.typical(item["name"].line(), sm, item["sm_count"].count())
    if not 0 < len(profile.id.encode()) <= 100:
        raise item["name"].error(
            "a device's name needs 1 to 100 letters or digits.",
            "Give the name that `kbundle doctor` prints on the device.",
        )
    if item["max_shared"]:
        profile = replace(profile, max_shared=item["max_shared"].convert(parse_size))
    return replace(profile, memory_gib=_memory_gib(item["memory"])) if item["memory"] else profile


def _memory_gib(setting: Setting) -> int:
    if not 1 <= (gib := (size := setting.convert(parse_size)) >> 30) <= _MOST_MEMORY_GIB:
        raise setting.error(
            f"{size:,} bytes is not between 1 GiB and {_MOST_MEMORY_GIB} GiB.",
            'Give the total that nvidia-smi shows, with its unit, as in "49140 MiB".',
        )
    return gib


def _covering_devices(
    listed: Mapping[Profile, Setting], target_sets: list[tuple[Target, ...]]
) -> tuple[Profile, ...]:
    devices = {device.id: device for device in listed}
    for device, item in listed.items():
        if not any(fitting(targets, device.sm) for targets in target_sets):
            raise item.error(f"no target runs on {device.id}.", f"Add sm_{device.sm} to `targets`.")
    for targets in target_sets:
        for target in targets:
            made = [sm for sm in target.capabilities if sm in (target.sm, *KNOWN_CAPABILITIES)]
            choosers = [sm for sm in made if fitting(targets, sm)[0] == target]
            if choosers and not any(device.sm in choosers for device in devices.values()):
                device = typical_device(choosers[0])
                devices[device.id] = device
    return tuple(devices.values())


def _workload(name: str, table: Setting) -> Workload:
    table.table(_WORKLOAD_KEYS)
    if not (run := _command(table["run"])):
        raise table["run"].error(
            "this key is required.", 'Set it to a command: ["python", "workload.py"].'
        )
    if (drive := _command(table["drive"])) and not table["ready"]:
        raise table["ready"].error("`drive` needs this key.", _READY_FIX)
    env = {
        item.identifier(key): item.text() if isinstance(item.value, str) else spell(item.scalar())
        for key, item in table["env"].table().items()
    }
    if (gpus := table["gpus"].count() if table["gpus"] else 1) > MOST_GPUS:
        raise table["gpus"].error(f"a dry run has at most {MOST_GPUS} GPUs.", "Use fewer ranks.")
    return Workload(
        name=_file_safe(table, name),
        run=run,
        env=env,
        timeout=(table["timeout"].number() or None) if table["timeout"] else None,
        zeros=bool(table["readback"]) and table["readback"].choice(("error", "zeros")) == "zeros",
        gpus=gpus,
        # A closing slash says that a path is a folder.
        writes=tuple(w.path() + "/" * w.line().endswith("/") for w in table["writes"].items()),
        ready=_local_url(table["ready"]) if table["ready"] else "",
        drive=drive,
        tolerate=tuple(item.line() for item in table["tolerate"].items()),
    )


def _command(setting: Setting) -> tuple[str, ...]:
    if isinstance(setting.value, str):
        return tuple(setting.shell_words())
    words = setting.items()
    return tuple(w.text() if isinstance(w.value, str) else spell(w.scalar()) for w in words)


def _local_url(setting: Setting) -> str:
    """Accept only a loopback URL: the workload starts its server on this machine."""
    match = _LOCAL_URL.fullmatch(url := setting.line())
    if not match or not 0 < int(match["port"] or 80) < 65536:
        raise setting.error(f"{url!r} is not an http URL on this machine's loopback.", _READY_FIX)
    return url
