"""What the collectives of two ranks leave behind, and how long one rank waits for the other."""

import multiprocessing
import signal
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.extras.capture.scenarios import Group

two_gpus = Group(gpus=2)


def work_together(rank):
    """Give a group whose timeout is far shorter than the default group's."""
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    x = torch.ones(4, device="cuda")
    for _ in range(20):
        dist.all_reduce(x)
        (dist.recv if rank else dist.send)(x, 1 - rank)
    hasty = dist.new_group(timeout=timedelta(seconds=4))
    dist.all_reduce(x, group=hasty)
    assert x.tolist() == [1 << 21] * 4
    return hasty


def hang(finished):
    work_together(1)
    finished.set()
    signal.pause()


@two_gpus
def test_collectives_leave_no_files_and_wait_only_for_their_groups_timeout():
    context = multiprocessing.get_context("fork")
    other = context.Process(target=hang, args=[finished := context.Event()], daemon=True)
    other.start()
    try:
        hasty = work_together(0)
        finished.wait()
        assert {path.suffix for path in Path("exchange").iterdir()} == {".alive"}
        message = r"test_exchange.py:\d+: rank 1 did not come to this all_reduce .* of 4 s"
        with pytest.raises(RuntimeError, match=message):
            dist.all_reduce(torch.ones(1, device="cuda"), group=hasty)
    finally:
        other.kill()
