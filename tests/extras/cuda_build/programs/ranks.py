"""Collectives on two ranks, under `spawn`. With an argument, they disagree or one dies."""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import triton
import triton.language as tl

from kbundle import DryRunError


@triton.jit
def store_through(table):
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 1.0)


def is_made_up(tensor):
    try:
        tensor.tolist()
    except DryRunError:
        return True
    return False


def collectives(rank):
    def own():
        return torch.tensor([rank + 1.0, 10.0], device="cuda")

    def empty(size):
        return torch.empty(size, device="cuda")

    for op, expected in {"SUM": [3, 20], "MAX": [2, 10], "AVG": [1.5, 10]}.items():
        dist.all_reduce(x := own(), getattr(dist.ReduceOp, op))
        assert x.tolist() == expected
    dist.broadcast(x := own() if rank else empty(2), 1)
    assert x.tolist() == [2, 10]
    dist.all_gather(parts := [empty(2), empty(2)], own())
    assert torch.cat(parts).tolist() == [1, 10, 2, 10]
    dist.reduce_scatter_tensor(x := empty(1), own())
    assert x.item() == [3, 20][rank]
    dist.all_to_all_single(x := empty(2), own())
    assert x.tolist() == [[1, 2], [10, 10]][rank]
    swap = [dist.P2POp(dist.irecv, x, 1 - rank), dist.P2POp(dist.isend, own(), 1 - rank)]
    for work in dist.batch_isend_irecv(swap):
        work.wait()
    assert x.tolist() == [2 - rank, 10]
    dist.all_gather_object(objects := [None, None], "long" * rank)
    assert objects == ["", "long"]
    assert functional.all_reduce(own(), "sum", dist.group.WORLD).tolist() == [3, 20]
    alone = [dist.new_group([0]), dist.new_group([1])][rank]
    dist.all_reduce(x := own(), group=alone)
    assert x.tolist() == [rank + 1, 10]

    dist.all_reduce(x := own() if rank else empty(2))
    assert is_made_up(x)
    norm = torch.nn.SyncBatchNorm(1024).cuda()
    norm(torch.ones(512, 1024, device="cuda", requires_grad=True)).sum().backward()
    assert is_made_up(norm.running_mean)
    written, table = own(), empty(1).long()
    store_through[(1,)](table.fill_(written.data_ptr()))
    assert written.tolist() == [1, 10]
    if rank:
        open("written", "w").close()
    dist.barrier()
    assert os.path.exists("written")


def main(rank, fault):
    torch.cuda.set_device(rank)
    store = dist.FileStore("store", 2)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=2, device_id=rank)
    dist.barrier()
    if fault == "dies" and rank:
        os._exit(0)
    if fault:
        dist.all_reduce(torch.ones(1 + rank, device="cuda"))
    collectives(rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, ("".join(sys.argv[1:]),), nprocs=2)
