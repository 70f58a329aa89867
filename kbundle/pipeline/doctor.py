"""`doctor`: what this machine has, and whether a bundle will run on it."""

import json
import platform
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

import kbundle
from kbundle.bundle.reader import Bundle
from kbundle.compiler.cache import Cache
from kbundle.compiler.languages import BACKENDS
from kbundle.isolation.starting import best_level
from kbundle.model.devices import Profile
from kbundle.model.errors import DriverError, Error
from kbundle.model.targets import Target, fitting
from kbundle.model.warning import warning
from kbundle.providers.kinds import PROVIDERS
from kbundle.runtime.devices import driver
from kbundle.system.versions import ABSENT, installed_version

_PATCHES = "kbundle.providers.captured.patches"


@dataclass(frozen=True)
class Fit:
    device: str
    targets: list[Target]
    problem: str | None


@dataclass
class DoctorReport:
    versions: dict[str, str]
    compilers: dict[str, str | None]
    cache: Path
    isolation: str | None
    """How a dry run is kept from changing files: "overlay", "landlock", or not at all."""
    driver: str | None = None
    driver_problem: str | None = None
    devices: list[Profile] = field(default_factory=list)
    bundle: Path | None = None
    fits: list[Fit] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What may cause misses, such as a GPU that the bundle was not replayed for."""
    patches: dict[str, list[str]] = field(default_factory=dict)
    """With `--patches`, the names that each part of kbundle replaces in installed packages."""
    error: str | None = None


def doctor(path: Path | None = None, *, patches: bool = False) -> DoctorReport:
    versions = {"kbundle": kbundle.__version__, "python": platform.python_version()}
    versions["cuda-bindings"] = installed_version("cuda-bindings")
    found = {tool: each.version(tool) for each in BACKENDS.values() for tool in each.tools}
    compilers = {tool: None if version == ABSENT else version for tool, version in found.items()}
    report = DoctorReport(versions, compilers, Cache.default().folder, best_level(), bundle=path)
    try:
        report.driver = "CUDA {}.{}".format(*driver.version())
        report.devices = [gpu.profile for gpu in driver.gpus()]
    except DriverError as error:
        report.driver_problem = str(error)
    if patches:
        listed = subprocess.run([sys.executable, "-Pm", _PATCHES], capture_output=True, text=True)
        if listed.returncode:
            raise Error(
                f"The patches cannot be made: {listed.stderr.strip().splitlines()[-1]}\n",
                f"Run `python -m {_PATCHES}` to see which package fails, and install a release of "
                "it that kbundle supports.",
            )
        report.patches, report.notes = json.loads(listed.stdout.splitlines()[-1])
    if path:
        bundle = Bundle(path)
        bundle.verify()
        lacking = [str(error) for provider in PROVIDERS for error in provider.lacks(bundle)]
        report.fits = [_fit(bundle, device, report.notes) for device in report.devices]
        report.fits = [
            replace(f, problem=f.problem or "\n".join(lacking) or None) for f in report.fits
        ]
        problems = [*lacking, report.driver_problem, *(fit.problem for fit in report.fits)]
        if causes := list(dict.fromkeys(filter(None, problems))):
            runs_on_some = any(not fit.problem for fit in report.fits)
            where = "every GPU of this machine" if runs_on_some else "this machine"
            report.error = "\n".join([f"{path} will not run on {where}.", *causes])
    return report


def _fit(bundle: Bundle, device: Profile, notes: list[str]) -> Fit:
    shipped: dict[str, dict[Target, int]] = {}
    for variant in bundle.variants():
        shipped.setdefault(variant.candidate.kernel, {})[variant.target] = variant.module
    best = {name: fitting(targets, device.sm)[:1] for name, targets in shipped.items()}
    found = [item for provider in PROVIDERS for item in provider.device_problems(bundle, device)]
    problems = [item for item in found if isinstance(item, Error)]
    try:
        for number in {shipped[name][t] for name, targets in best.items() for t in targets}:
            driver.require(bundle.module(number).cuda, "Its code")
    except DriverError as error:
        problems = [error]
    problem = "\n".join(map(str, problems)) or None
    risks = [] if problem else [warning("other-card", str(item)) for item in found]
    notes += [text for text in risks if text not in notes]
    return Fit(device.name, sorted({t for targets in best.values() for t in targets}), problem)
