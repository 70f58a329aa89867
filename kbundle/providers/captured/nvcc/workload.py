"""Gives a workload a toolkit that records or checks its builds, and sums those up afterwards."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kbundle.bundle.reader import Bundle
from kbundle.compiler.cache import Cache
from kbundle.model.devices import Profile
from kbundle.model.errors import listing
from kbundle.model.warning import warning
from kbundle.providers.captured.nvcc import questions, scouting, stocking
from kbundle.providers.captured.options import ServeOptions
from kbundle.recording.journal import Journal, entry, of_kind, read_journals
from kbundle.recording.session import Session
from kbundle.system.entries import Entries
from kbundle.toolkit import hiding
from kbundle.toolkit.building import TOOL
from kbundle.toolkit.finding import Tools, why_no_toolkit
from kbundle.toolkit.home import Home
from kbundle.toolkit.shelf import Shelf
from kbundle.toolkit.stand_in import SERVED

_PACKAGE = __name__.rpartition(".")[0]
_CACHES = (
    *("DG_JIT_CACHE_DIR", "SGLANG_DG_CACHE_DIR", "SGLANG_JIT_CACHE_DIR"),
    *("SGLANG_CUTE_AOT_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TVM_FFI_CACHE_DIR"),
    "VLLM_CACHE_ROOT",
)
"""A library that finds its kernel in one of these runs no compiler, so each starts empty."""
_LIBRARIES = ("deep_gemm", "flashinfer", "sglang")
_SIGNS = r"(?i)nvcc|ninja|CUDA_HOME|CUDA installation"
"""The last words of a program that has failed for want of a toolkit."""


@contextmanager
def toolkit(session: Session, given: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Gives the variables to change. With no nvcc and nothing to serve, there is no stand-in."""
    scratch, tools = Path(session.folder), Tools.find(given)
    caches = {name: str(scratch / "libraries" / name.lower()) for name in _CACHES}
    shipped = Bundle(session.bundle) if session.mode == "check" else None
    builds = shipped.builds if shipped and stocking.products(shipped.builds) else []
    if not (tools.nvcc or builds):
        yield caches
        Journal(scratch).add(entry("hint", text=why_no_toolkit(), signs=_SIGNS))
        if session.mode != "check" and (found := listing(filter(find_spec, _LIBRARIES))):
            effect = f"Without nvcc, {found} may choose other kernels, or have none to ship."
            Journal(scratch).add(
                entry("note", text=warning("no-nvcc", f"{effect} {why_no_toolkit()}"))
            )
        return
    (folder := scratch / "cuda").mkdir()
    settings, lacks_cxx = (
        _settings(session),
        bool(builds) and not (tools.cxx and session.has_compilers),
    )
    home = Home(tools, given, settings, questions.among(builds), lacks_cxx=lacks_cxx)
    home.write(folder, folder)
    if shipped:
        options = ServeOptions(*settings["served"][0])
        shelf = Shelf(Entries(settings["entries"]), str(folder))
        stocking.stock(shelf, stocking.servable(options, shipped))
    with scouting.compiling(scratch, str(folder)) if session.scouts else nullcontext():
        yield caches | home.variables(folder)
    _sum_up(session, tools, folder)


def _settings(session: Session) -> dict[str, Any]:
    device, is_checked = (
        session.device and Profile.from_json(session.device),
        session.mode == "check",
    )
    options = ServeOptions(session.bundle, "compile", None, host_code=session.host_code)
    return {
        "otherwise": f"{_PACKAGE}.{'checking' if is_checked else 'recording'}",
        "entries": f"{session.folder}/shelf",
        "is_checked": is_checked,
        "scratch": session.folder,
        "root": session.root,
        "sm": device and device.sm,
        "device": device.id if device else "this machine",
        "capture": session.providers["captured"],
        "scouts": session.scouts,
        "served": [[*options]],
        "hidden": None if session.has_compilers else f"{session.folder}/{hiding.FOLDER}",
    }


def _sum_up(session: Session, tools: Tools, folder: Path) -> None:
    journal = Journal(scratch := Path(session.folder))
    for _ in set(served.read_text().split()) if (served := folder / SERVED).exists() else ():
        journal.add(entry("prebuilt"))
    entries = [*read_journals(scratch)]
    if any(of_kind("compiled", entries)) or session.scouts:
        Cache.default().tidy(eager=False)
    if stocking.products(item["build"] for item in of_kind("build", entries)):
        for answer in (answers := [*questions.usual(tools)]):
            journal.add_build(questions.as_build(answer))
        journal.add(entry("release", jit=TOOL, release=questions.release_in(answers)))
        journal.add(entry("prebuilt", device=session.device or _first_gpu()))


def _first_gpu() -> Any:
    from kbundle.runtime.devices import driver

    return driver.gpus()[0].profile.to_json()
