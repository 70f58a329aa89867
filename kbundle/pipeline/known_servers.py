"""What `init` knows of LLM servers: how to recognise each one's command, and the keys it needs."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from kbundle.model.errors import UsageError


@dataclass(frozen=True)
class Server:
    title: str
    commands: tuple[tuple[str, str], ...]
    """Pairs of adjacent words. Any command that starts the server has one of these pairs."""
    port: int
    parallel: tuple[tuple[str, ...], ...]
    """The spellings of each flag that multiplies the number of GPUs."""
    keys: Mapping[str, object]
    """Further keys of the workload, as they are written into the recipe."""


SERVERS = (
    Server(
        title="vLLM",
        commands=(("vllm", "serve"), ("-m", "vllm.entrypoints.openai.api_server")),
        port=8000,
        parallel=(
            ("--tensor-parallel-size", "-tp"),
            ("--pipeline-parallel-size", "-pp"),
            ("--data-parallel-size", "-dp"),
            ("--prefill-context-parallel-size", "-pcp"),
        ),
        keys={"env": {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}},
    ),
    Server(
        title="SGLang",
        commands=(("sglang", "serve"), ("-m", "sglang.launch_server")),
        port=30000,
        parallel=(
            ("--tensor-parallel-size", "--tp-size", "--tp"),
            ("--pipeline-parallel-size", "--pp-size", "--pp"),
            ("--data-parallel-size", "--dp-size", "--dp"),
        ),
        keys={"env": {"SGLANG_HOST_IP": "127.0.0.1"}},
    ),
)


def recognise(command: Sequence[str]) -> Server | None:
    pairs = {(Path(word).name, after) for word, after in pairwise(command)}
    return next((server for server in SERVERS if pairs.intersection(server.commands)), None)


def option(command: Sequence[str], *flags: str) -> str | None:
    """Return the last value of a flag, given as `--flag value` or `--flag=value`."""
    found = None
    for word, after in zip(command, [*command[1:], ""], strict=True):
        flag, equals, value = word.partition("=")
        if flag.replace("_", "-") in flags:
            found = value if equals else after
    return found


def number(command: Sequence[str], flags: Sequence[str], default: int) -> int:
    if (text := option(command, *flags)) is None:
        return default
    if not re.fullmatch("[1-9][0-9]{0,8}", text):
        raise UsageError(f"The command gives {flags[0]} as {text!r}.", "Give a positive number.")
    return int(text)


def gpus(server: Server, command: Sequence[str]) -> int:
    sizes = {flags[0]: number(command, flags, 1) for flags in server.parallel}
    if "--enable-dp-attention" in command:  # Its replicas share the tensor-parallel GPUs.
        del sizes["--data-parallel-size"]
    return math.prod(sizes.values())


def is_pooling(command: Sequence[str]) -> bool:
    """Whether the command serves embeddings or scores, and so generates no text."""
    converted = option(command, "--convert") in ("embed", "classify")
    return converted or option(command, "--runner") == "pooling" or "--is-embedding" in command


def require_plain_http(command: Sequence[str]) -> None:
    for flag in ("--uds", "--ssl-certfile", "--ssl-keyfile"):
        if option(command, flag) is not None:
            raise UsageError(
                f"The command has {flag}, but a replay reaches its server by plain HTTP.",
                "Leave the flag out here. It chooses no kernel, so production may still have it.",
            )


def on_loopback(command: Sequence[str]) -> list[str]:
    """Give the command a loopback `--host`, so that its made-up answers stay on this machine."""
    if (host := option(command, "--host")) == "127.0.0.1":
        return [*command]
    if host is None:
        return [*command, "--host", "127.0.0.1"]
    words = ["--host=127.0.0.1" if word.startswith("--host=") else word for word in command]
    before = ["", *words]
    return ["127.0.0.1" if before[at] == "--host" else word for at, word in enumerate(words)]
