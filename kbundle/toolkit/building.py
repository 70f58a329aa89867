"""Builds a request once, into kbundle's cache, and describes the product for a bundle."""

import json
import os
import re
import shutil
import subprocess
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from kbundle.binaries import elf, host_library
from kbundle.compiler.cache import Cache
from kbundle.model.builds import DEVICE_KINDS, Artifact, Build, Inputs, hidden, labels
from kbundle.model.encoding import compact, digest
from kbundle.system.stand_ins import real_program
from kbundle.toolkit import compile_times, loading
from kbundle.toolkit.labelling import Labelling, torchs_release
from kbundle.toolkit.observing import observe
from kbundle.toolkit.request import Request
from kbundle.toolkit.shelf import Product, Shelf
from kbundle.toolkit.uncapturable import Uncapturable

TOOL = "nvcc"
PREFIX = f"{TOOL}."
_OBSERVING = ("labelling.py", "observer.c", "observing.py", "roots.py")
"""The files that decide what a build is seen to read. Their text is in the cache's key."""
_ATTRIBUTE = re.compile(rb"__\w+__\s*\((?:[^()]|\([^()]*\))*\)")
_KERNEL = re.compile(rb"__global__[\w\s]*?(\w+)\s*\(|&\s*(?:\w+::)*(\w+)\s*<")
_TARGET = re.compile(r"--?(arch|code|gencode|generate-code|gpu-architecture|gpu-code)")
_ARCHITECTURE = re.compile(r"(?:sm|compute)_\d+[af]?")


class Builder:
    """Builds one request through kbundle's cache, whose key includes the real tools' versions."""

    def __init__(self, request: Request, home: str) -> None:
        self._request, self._home = request, home
        made_by = [_identity(program, request) for program in _programs(request)]
        own = [Path(__file__).with_name(name).read_text() for name in _OBSERVING]
        self._shelf = Shelf(Cache.default(), digest([made_by, own]))

    def cached(self) -> Product | None:
        return self._shelf.find(self._request)

    def compile(self) -> Product:
        """Run the build with the real tools, and cache it. Raises Rejected or Uncapturable."""
        request = self._request
        began = time.monotonic()
        seen = observe(request, self._home)
        compile_times.remember(request.key, time.monotonic() - began)
        labelling = Labelling(request, seen, self._shelf.states, self._home)
        if lacking := next((path for path in request.outputs if not os.path.isfile(path)), None):
            raise Uncapturable(f"it does not write {lacking}")
        outputs = [Path(path).read_bytes() for path in request.outputs]
        for path in (word for word in request.flags if word.startswith("/") and ".so" in word):
            if any(os.fsencode(f"\0{path}\0") in data for data in outputs):
                raise Uncapturable(f"it will load {path} by that path, since that has no soname")
        log = b"" if request.from_ninja else _without_paths(seen.log, request)
        product = Product(outputs, log, *labelling.reads(torchs_release(request)))
        self._shelf.put(request.key, product)
        self._shelf.states.save()
        return product


def name_of(request: Request) -> str:
    """Name a build after ninja's output, or after the first kernel that nvcc is given.

    The names of nvcc's files are the last resort, since they may be random.
    """
    texts = (_ATTRIBUTE.sub(b"", text) for text in request.texts.values())
    if not request.from_ninja and (kernel := next(filter(None, map(_KERNEL.search, texts)), None)):
        return PREFIX + (kernel[1] or kernel[2]).decode()
    path = request.outputs[0] if request.from_ninja else [*request.sources, *request.outputs][0]
    return PREFIX + os.path.basename(path).partition(".")[0]


def asked_by(request: Request) -> Build:
    """Return the `Build` for a request, with only the inputs that are known before it is built."""
    return Build(TOOL, name_of(request), request.key, _inputs(request))


def described(request: Request, product: Product) -> Build:
    outputs = [*map(Artifact.of, request.kinds, product.outputs)]
    logs = [Artifact.of("log", product.log)] if product.log else []
    reads = Artifact.of("manifest", compact(product.reads))
    hosted = (
        d
        for kind, d in zip(request.kinds, product.outputs, strict=True)
        if kind not in DEVICE_KINDS
    )
    needs = (loading.needs(data) for data in hosted if elf.is_host_code(data))
    return replace(
        asked_by(request),
        environment={label: need for each in needs for label, need in each.items()},
        variant=reads.sha256[:16],
        artifacts=(*outputs, *logs, reads),
        kernels=len(set().union(*map(host_library.kernels, product.outputs))),
    )


def product_of(build: Build) -> Product:
    """Return the product that a shipped build holds. This reads the build's artifacts."""
    outputs = [bytes(item.data) for item in build.artifacts if item.kind not in ("log", "manifest")]
    log = b"".join(bytes(item.data) for item in build.artifacts if item.kind == "log")
    return Product(outputs, log, json.loads(build.read("manifest")))


def _inputs(request: Request) -> Inputs:
    values: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for step in request.steps:
        label = "the list of programs"
        for word in step.spelled:
            if word.startswith("-"):
                flag, _, word = word.partition("=")
                label = "the target" if _TARGET.fullmatch(flag) else f"the flag {flag:.80}"
            if label == "the target":
                values[label] |= dict.fromkeys(_ARCHITECTURE.findall(word)[-1:])
            elif "<source " not in word and "<output " not in word:
                values[label][word] = None
    found = {label: " ".join(own).strip() or "given" for label, own in values.items()}
    found |= {f"the variable {name}": value for name, value in request.variables.items()}
    sources = defaultdict(list)
    for path, label in request.sources.items():
        sources[f"the source {os.path.basename(path)}"].append(request.digests[label])
    return {**labels(found), **{label: hidden(own) for label, own in sources.items()}}


def _programs(request: Request) -> list[str]:
    """Return the programs that a request runs, with nvcc's host compiler, by default gcc."""
    words = " ".join([*request.flags, *map(str, map(request.fact, ["NVCC_PREPEND_FLAGS"]))])
    named = re.findall(r"(?:-ccbin|--compiler-bindir)[= ](\S+)", words)
    hosts = [f"{path}/gcc" if os.path.isdir(path) else path for path in named]
    hosts.append(request.fact("NVCC_CCBIN") or "gcc")
    return [*dict.fromkeys([*(step.words[0] for step in request.steps), *hosts])]


def _identity(program: str, request: Request) -> str:
    found = shutil.which(program, path=request.environment.get("PATH", os.defpath))
    if not (real := real_program(found)):
        return ""
    said = subprocess.run([real, "--version"], capture_output=True, stdin=subprocess.DEVNULL)
    return said.stdout.decode(errors="replace")


def _without_paths(log: bytes, request: Request) -> bytes:
    """Remove this machine's paths from a build's log.

    The log ships because a library may look for a warning in it.
    """
    places = {os.path.dirname(path) for path in (*request.sources, *request.outputs)}
    for place in sorted({*places, *request.roots.paths.values()} - {"/"}, key=len, reverse=True):
        log = log.replace(os.fsencode(f"{place}/"), b"")
    return log
