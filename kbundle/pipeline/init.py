"""`init`: writes a recipe that captures a program or a server, or the quickstart project."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from kbundle.model.devices import MOST_GPUS, find_device
from kbundle.model.errors import SpellingError, UsageError, listing
from kbundle.model.recipe import is_combining
from kbundle.model.warning import warning
from kbundle.pipeline import known_servers
from kbundle.pipeline.known_servers import Server
from kbundle.system.files import write_file

_FILES = ("kbundle.toml", "kernels.cu", "workload.py")
# A wheel carries the files beside this module. A checkout has them among the recipes.
_HOMES = (Path(__file__).parent, Path(__file__).parents[2] / "recipes")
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
_SERVER_RECIPE = """\
name = {name}
devices = {devices}

[capture]
# Also ship shared libraries, and the graphs that can ship. A replica that is given --host-code
# runs them with all of its rights, so trust the bundle as you trust the server's own code.
host_code = true
generic = "all"   # Also ship code for any integer and alignment, since those follow the traffic.

[workloads.serve]
run = {run}
ready = "http://127.0.0.1:{port}/health"   # Polled until it answers 200.
drive = ["python", "traffic.py"]   # Then run. When it ends, the server is stopped.
readback = "zeros"   # The server reads its sampled tokens, which a dry run makes up.
{keys}\
"""
_TRUST = (
    "The recipe sets host_code = true, so the bundle holds shared libraries and may hold graphs. "
    "`kbundle run --host-code` runs those with all of the server's rights, so trust the bundle as "
    "you trust {title}'s own code."
)
_GPUS = "gpus = {}   # How many of each device the dry run has.\n"


@dataclass(frozen=True)
class InitReport:
    folder: Path
    files: list[Path]
    notes: list[str]


def init(
    folder: Path, devices: Sequence[str] = (), command: Sequence[str] = (), gpus: int | None = None
) -> InitReport:
    """Write a recipe that captures `command`, or the quickstart project if there is none."""
    notes = []
    if command and re.match(r"\w+=", command[0]):
        cause = f"The command starts with {command[0]}, which only a shell understands."
        raise UsageError(cause, "Put `env` in front of it.")
    if server := known_servers.recognise(command):
        recipe = _serving(server, _heading(folder, devices), command, gpus)
        contents = {_FILES[0]: recipe.encode(), "traffic.py": _template("vllm/traffic.py")}
        notes = [*_notes(server, command, gpus)]
    elif command:
        heading = _heading(folder, devices)
        recipe = _RECIPE.format(**heading, run=_toml(command), gpus=_gpus(gpus or 1))
        contents = {_FILES[0]: recipe.encode()}
    elif devices or (gpus or 1) > 1:
        flag = "--device" if devices else "--gpus"
        raise UsageError(f"{flag} is for a program to capture.", "Give its command after `--`.")
    else:
        contents = {name: _template(f"quickstart/{name}") for name in _FILES}
    files = [folder / name for name in contents]
    if taken := [str(file) for file in files if file.exists() or file.is_symlink()]:
        raise UsageError(
            f"Already there: {listing(taken)}. Nothing was written.", "Name a new folder."
        )
    for file in files:
        write_file(file, contents[file.name])
    return InitReport(folder, files, notes)


def _template(path: str) -> bytes:
    return next(home / path for home in _HOMES if (home / path).exists()).read_bytes()


def _serving(
    server: Server, heading: dict[str, str], command: Sequence[str], gpus: int | None
) -> str:
    known_servers.require_plain_http(command)
    if (port := known_servers.number(command, ["--port"], server.port)) > 65535:
        raise UsageError(f"The command gives --port as {port}.", "Give one below 65536.")
    if (gpus := gpus or known_servers.gpus(server, command)) > MOST_GPUS:
        cause = f"The command uses {gpus} GPUs, and a dry run has at most {MOST_GPUS}."
        raise UsageError(cause, "Use fewer ranks.")
    keys = _gpus(gpus) + "".join(f"{key} = {_toml(value)}\n" for key, value in server.keys.items())
    run = _toml(known_servers.on_loopback(command))
    return _SERVER_RECIPE.format(**heading, run=run, port=port, keys=keys)


def _notes(server: Server, command: Sequence[str], gpus: int | None) -> Iterator[str]:
    option = partial(known_servers.option, command)
    yield warning("trust-host-code", _TRUST.format(title=server.title))
    if option("--load-format") != "dummy":
        yield warning(
            "real-weights",
            f"Without --load-format dummy, {server.title} will fetch and read the model's weights, "
            "which a dry run does not need. Add that to `run`.",
        )
    if (host := option("--host")) not in (None, "127.0.0.1"):
        yield f"`run` has --host 127.0.0.1 in place of {host}, since its answers are made up."
    if option("--api-key") is not None:
        text = "The recipe holds your --api-key. Remove it, or set SERVER_API_KEY for traffic.py."
        yield warning("api-key", text)
    if gpus and gpus < (ranks := known_servers.gpus(server, command)):
        text = f"The command seems to need {ranks} GPUs, and --gpus gives it {gpus}. Raise `gpus`."
        yield warning("too-few-gpus", text)
    if known_servers.is_pooling(command):
        yield warning(
            "no-completions",
            "traffic.py asks for completions, which this server does not give. Rewrite it to send "
            "your own requests, at several lengths and batch sizes.",
        )
    if option("--config") is not None and not gpus:
        yield warning(
            "config-unread",
            "The --config file was not read. If it sets a port or ranks, edit `ready` and `gpus`.",
        )


def _gpus(count: int) -> str:
    return _GPUS.format(count) if count > 1 else ""


def _heading(folder: Path, devices: Sequence[str]) -> dict[str, str]:
    if not devices:
        raise UsageError(
            "A recipe needs at least one device.",
            "Name each GPU to ship for with --device, as in --device a100 --device h100.",
        )
    try:
        # A target such as sm_90 stays as it was given: it stands for a typical card.
        names = {find_device(device): device for device in devices}.values()
    except SpellingError as error:
        raise UsageError(f"--device: {error.cause}", error.fix) from None
    return {"name": _quoted(_recipe_name(folder)), "devices": _toml(names)}


def _recipe_name(folder: Path) -> str:
    text = folder.resolve().name
    accents = "".join(filter(is_combining, text))
    return re.sub(rf"[^\w{accents}.+-]+", "-", text).lstrip(f".+-{accents}")[:100] or "app"


def _toml(value: object) -> str:
    if isinstance(value, str):
        return _quoted(value)
    if isinstance(value, Mapping):
        return f"{{ {', '.join(f'{key} = {_toml(item)}' for key, item in value.items())} }}"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, Iterable) else json.dumps(value)


def _quoted(text: str) -> str:
    """Quote text for TOML. JSON's quoting does, except for DEL and for bytes that are not UTF-8."""
    if re.search("[\ud800-\udfff]", text):
        raise UsageError(f"{text!r} is not UTF-8, which a recipe must be.", "Rename it.")
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
