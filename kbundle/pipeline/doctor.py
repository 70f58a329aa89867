"""`doctor`: what this machine has, and whether a bundle will run on it."""

import importlib.metadata
import platform
from dataclasses import dataclass, field
from pathlib import Path

import kbundle
from kbundle.bundle.reader import Bundle
from kbundle.bundle.replayed import recipe_entry, why_not_replayed
from kbundle.compiler.backend import ABSENT
from kbundle.compiler.cache import Cache
from kbundle.compiler.languages import BACKENDS
from kbundle.model.devices import Profile
from kbundle.model.errors import DriverError, Error, listing
from kbundle.model.targets import Target, fitting
from kbundle.runtime.devices import driver
from kbundle.runtime.dispatch.errors import no_target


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
    driver: str | None = None
    driver_problem: str | None = None
    devices: list[Profile] = field(default_factory=list)
    bundle: Path | None = None
    fits: list[Fit] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What may cause misses on a GPU that the bundle runs on."""
    error: str | None = None


def doctor(path: Path | None = None) -> DoctorReport:
    versions = {"kbundle": kbundle.__version__, "python": platform.python_version()}
    versions["cuda-bindings"] = importlib.metadata.version("cuda-bindings")
    found = {tool: each.version(tool) for each in BACKENDS.values() for tool in each.tools}
    compilers = {tool: None if version == ABSENT else version for tool, version in found.items()}
    report = DoctorReport(versions, compilers, Cache.default().folder, bundle=path)
    try:
        report.driver = "CUDA {}.{}".format(*driver.version())
        report.devices = [gpu.profile for gpu in driver.gpus()]
    except DriverError as error:
        report.driver_problem = str(error)
    if path:
        bundle = Bundle(path)
        bundle.verify()
        report.fits = [_fit(bundle, device) for device in report.devices]
        usable = [d for d, fit in zip(report.devices, report.fits, strict=True) if not fit.problem]
        notes = (why_not_replayed(bundle, device) for device in dict.fromkeys(usable))
        report.notes = list(filter(None, notes))
        problems = [report.driver_problem, *(fit.problem for fit in report.fits)]
        if causes := list(dict.fromkeys(filter(None, problems))):
            report.error = "\n".join([f"{path} will not run on all of this machine.", *causes])
    return report


def _fit(bundle: Bundle, device: Profile) -> Fit:
    shipped: dict[str, dict[Target, int]] = {}
    for variant in bundle.variants():
        shipped.setdefault(variant.candidate.kernel, {})[variant.target] = variant.module
    best = {name: fitting(targets, device.sm)[:1] for name, targets in shipped.items()}
    problems: list[Error] = []
    # Captured kernels are judged together, since a program may launch others on each card.
    if (captured := bundle.captured.targets) and not fitting(captured, device.sm):
        key = f"`devices` as {recipe_entry(device)}"
        problems.append(no_target("It has no captured kernels", captured, device, key))
    if lacking := [name for name in bundle.kernels() if name in best and not best[name]]:
        offered = {target for name in lacking for target in shipped[name]}
        problems.append(no_target(f"It has no {listing(lacking)}", offered, device))
    try:
        for number in {shipped[name][t] for name, targets in best.items() for t in targets}:
            driver.require(bundle.module(number).cuda, "Its code")
    except DriverError as error:
        problems = [error]
    problem = "\n".join(map(str, problems)) or None
    return Fit(device.name, sorted({t for targets in best.values() for t in targets}), problem)
