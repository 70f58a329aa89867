"""`doctor`: what this machine has, and whether a bundle will run on it."""

import importlib.metadata
import platform
from dataclasses import dataclass, field
from pathlib import Path

import kbundle
from kbundle.bundle.reader import Bundle
from kbundle.compiler.backend import ABSENT
from kbundle.compiler.cache import Cache
from kbundle.compiler.languages import BACKENDS
from kbundle.model.devices import Profile
from kbundle.model.errors import DriverError, listing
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
        problems = [report.driver_problem, *(fit.problem for fit in report.fits)]
        if causes := list(dict.fromkeys(filter(None, problems))):
            report.error = "\n".join([f"{path} will not run on all of this machine.", *causes])
    return report


def _fit(bundle: Bundle, device: Profile) -> Fit:
    shipped: dict[str, dict[Target, int]] = {}
    for variant in bundle.variants():
        shipped.setdefault(variant.candidate.kernel, {})[variant.target] = variant.module
    best = {name: fitting(targets, device.sm)[:1] for name, targets in shipped.items()}
    problem = None
    if lacking := [name for name, targets in best.items() if not targets]:
        offered = {target for name in lacking for target in shipped[name]}
        problem = str(no_target(f"It has no {listing(lacking)}", offered, device))
    try:
        for number in {shipped[name][t] for name, targets in best.items() for t in targets}:
            driver.require(bundle.module(number).cuda, "Its code")
    except DriverError as error:
        problem = str(error)
    return Fit(device.name, sorted({t for targets in best.values() for t in targets}), problem)
