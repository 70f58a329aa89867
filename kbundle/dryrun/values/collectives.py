"""Carries out NCCL's transfers: small ones really happen, through the host.

The results of large transfers are made up. Every rank can recognize a large transfer by its count,
so no rank waits for another.
"""

import ctypes
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy
import torch

from kbundle.dryrun import errors
from kbundle.dryrun.libraries import core
from kbundle.dryrun.validity import is_small
from kbundle.dryrun.values import blocks, pointers
from kbundle.dryrun.values.exchange import Exchange, Post, Topic
from kbundle.model.encoding import digest

_DTYPES = [
    getattr(torch, name)
    for name in (
        *("int8", "uint8", "int32", "uint32", "int64", "uint64", "half", "float", "double"),
        *("bfloat16", "float8_e4m3fn", "float8_e5m2"),
    )
]
"""torch's dtypes, indexed by `ncclDataType_t`."""
_REDUCTIONS = (torch.add, torch.mul, torch.maximum, torch.minimum, torch.add)
"""The reductions, indexed by `ncclRedOp_t`. The last is the mean, which is divided afterwards."""
_FLAGGED = numpy.dtype([("byte", numpy.uint8), ("real", bool)])
_REDUCING = ("all_reduce", "reduce", "reduce_scatter")
_GIVES_EACH_A_PART = ("reduce_scatter", "all_to_all", "scatter")
_TAKES_A_PART_FROM_EACH = ("all_gather", "all_to_all", "gather")
_FROM_ONE = ("broadcast", "scatter", "receive")
_TO_ONE = ("reduce", "gather")


@dataclass(frozen=True)
class _Transfer:
    kind: str
    handle: int
    """The `ncclComm_t`."""
    key: int
    size: int
    rank: int
    source: int
    target: int
    count: int
    dtype: Any
    reduction: int
    peer: int

    @classmethod
    def of(cls, given: core.Transfer) -> "_Transfer":
        own = given.communicator.contents
        buffers = given.source or 0, given.target or 0, given.count, _DTYPES[given.type]
        communicator = ctypes.addressof(own), own.key, own.size, own.rank
        return cls(given.kind.decode(), *communicator, *buffers, given.reduction, given.peer)

    @property
    def partners(self) -> Sequence[int]:
        """The ranks that this transfer sends to or receives from."""
        return [self.peer] if self.kind in ("send", "receive") else range(self.size)

    @property
    def part(self) -> int:
        """The size of one rank's part, in bytes."""
        return int(self.count * self.dtype.itemsize)

    @property
    def given(self) -> int:
        if self.kind in _FROM_ONE and (self.kind == "receive" or self.rank != self.peer):
            return 0
        return self.part * (self.size if self.kind in _GIVES_EACH_A_PART else 1)

    @property
    def taken(self) -> int:
        if self.kind == "send" or (self.kind in _TO_ONE and self.rank != self.peer):
            return 0
        return self.part * (self.size if self.kind in _TAKES_A_PART_FROM_EACH else 1)

    @property
    def is_small(self) -> bool:
        whole = self.kind in (*_GIVES_EACH_A_PART, *_TAKES_A_PART_FROM_EACH)
        return is_small([self.count, self.size if whole else 1], self.dtype)

    @property
    def label(self) -> str:
        """A description of the transfer, on which all of its ranks must agree."""
        kind = "send" if self.kind == "receive" else self.kind
        return f"{kind} of {self.part} bytes"


class _Collectives:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._counts: Counter[object] = Counter()
        self._thread = threading.local()

    @property
    def _pending(self) -> list[Callable[[], None]]:
        pending: list[Callable[[], None]] = vars(self._thread).setdefault("pending", [])
        return pending

    def post(self, pointer: Any) -> None:
        transfer = _Transfer.of(pointer.contents)
        if core.capture.value or not transfer.is_small:
            _deliver(transfer, None)
            return
        kind, rank, peer = transfer.kind, transfer.rank, transfer.peer
        pair = {"send": f"{rank}to{peer}", "receive": f"{peer}to{rank}"}.get(kind, "all")
        topic = self._next(f"{transfer.key:x}-{pair}", (rank, kind == "receive"))
        if kind != "receive":
            given = _flagged(transfer.source, transfer.given)
            self._exchange.post(
                topic, rank, transfer.partners, Post(transfer.label, given.tobytes())
            )
        if kind != "send":
            self._pending.append(lambda: self._finish(transfer, topic))

    def complete(self) -> None:
        pending, self._pending[:] = self._pending[:], []
        for finish in pending:
            finish()

    def split(self, pointer: Any, color: int, key: int) -> None:
        own = pointer.contents
        topic = self._next(f"{own.key:x}-all", (own.rank, False))
        ranks = range(own.size)
        self._exchange.post(topic, own.rank, ranks, Post("split", f"{color} {key}".encode()))
        posts = self._gather(topic, own.rank, ranks, "split", None)
        choices = [tuple(map(int, data.split())) for data in posts]
        members = sorted((c[1], rank) for rank, c in enumerate(choices) if c[0] == color)
        own.rank, own.size = members.index((key, own.rank)), len(members)
        own.key = int(digest([topic, color])[:16], 16)

    def _next(self, channel: str, end: tuple[int, bool]) -> tuple[str, int]:
        """Return the topic of the next transfer on a channel.

        Each `end` is counted apart, since one process may hold several ranks, and both ends of a
        channel.
        """
        self._exchange.join(channel.partition("-")[0], end[0])
        self._counts[channel, end] += 1
        return channel, self._counts[channel, end]

    def _gather(
        self, topic: Topic, rank: int, ranks: Sequence[int], label: str, handle: int | None
    ) -> list[bytes]:
        posts = self._exchange.take(topic, rank, ranks, label, partial(_timeout, handle))
        if other := next((post.label for post in posts if post.label != label), None):
            errors.fail(
                f"this rank's {label} meets another's {other}.",
                "Make every rank call the same collectives in the same order, with the same sizes.",
            )
        return [post.data for post in posts]

    def _finish(self, transfer: _Transfer, topic: tuple[str, int]) -> None:
        kind = transfer.kind
        posts = self._gather(
            topic, transfer.rank, transfer.partners, transfer.label, transfer.handle
        )
        parts = [numpy.frombuffer(data, _FLAGGED) for data in posts]
        if kind in _FROM_ONE and kind != "receive":
            parts = [parts[transfer.peer]]
        if kind in _GIVES_EACH_A_PART:
            parts = [part[transfer.rank * transfer.part :][: transfer.part] for part in parts]
        reduces = kind in _REDUCING
        _deliver(transfer, _reduced(transfer, parts) if reduces else numpy.concatenate(parts))


def install(exchange: Exchange) -> None:
    collectives = _Collectives(exchange)
    core.set_hooks(post=collectives.post, complete=collectives.complete, split=collectives.split)


def _timeout(handle: int | None) -> float:
    """Return the timeout, in seconds, of the process group that owns a communicator.

    torch exposes only one communicator for each group. Any other gets the longest timeout.
    """
    c10d, timeouts = torch.distributed.distributed_c10d, []
    for group in list(c10d._world.pg_map):
        with suppress(RuntimeError, AttributeError):
            backend = group._get_backend(torch.device("cuda"))
            timeouts.append(backend.options._timeout)
            if handle and backend._comm_ptr() == handle:
                return float(timeouts[-1].total_seconds())
    return float(max(timeouts, default=c10d.default_pg_timeout).total_seconds())


def _flagged(address: int, size: int) -> Any:
    flagged = numpy.zeros(size, _FLAGGED)
    if size and (block := blocks.find(address)):
        flagged["real"] = block.flags(block.bytes_at(address, size))
        flagged["byte"] = blocks.content(address, size) * flagged["real"]
    return flagged


def _reduced(transfer: _Transfer, parts: list[Any]) -> Any:
    if not transfer.count or transfer.reduction >= len(_REDUCTIONS):
        return None
    operands = [torch.from_numpy(part["byte"].copy()).view(transfer.dtype) for part in parts]
    try:
        result = reduce(_REDUCTIONS[transfer.reduction], operands)
    except NotImplementedError:
        return None
    if transfer.reduction == len(_REDUCTIONS) - 1:
        result = (result / transfer.size).to(transfer.dtype)
    flagged = numpy.empty(transfer.part, _FLAGGED)
    flagged["byte"] = result.view(torch.uint8).numpy()
    flagged["real"] = numpy.all([part["real"] for part in parts], axis=0)
    return flagged


def _deliver(transfer: _Transfer, flagged: Any) -> None:
    """Write a transfer's result to its target. If `flagged` is None, the result is all made up."""
    keeps_its_own = transfer.kind == "broadcast" and transfer.rank == transfer.peer
    if not transfer.taken or (keeps_its_own and transfer.source == transfer.target):
        return
    pointers.note_captured(transfer.target)
    if block := blocks.find(transfer.target):
        real = False
        if flagged is not None and flagged["real"].any():
            blocks.content(transfer.target, transfer.taken)[:] = flagged["byte"]
            real = bool(flagged["real"].all()) or flagged["real"]
        block.write(block.bytes_at(transfer.target, transfer.taken), real)
