"""Run by test_distributed.py under torchrun. Both ranks share one device, which gloo allows."""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

import sepconv
from sepconv.verify.check import tf32_set
from tests.comparison import assert_close, kernels_of, launched, small_model

STEPS = 3


def train(model, input):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    with sepconv.record() as calls:
        for _ in range(STEPS):
            optimizer.zero_grad()
            model(input).sin().mean().backward()
            optimizer.step()
    return launched(calls)


def shard(model, device):
    """A layer sharded on its own gets a class from FSDP2, and the others keep theirs."""
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
    for module in (model[0], model[4], model):
        fully_shard(module, mesh=mesh)
    return model


def ddp(model, device):
    return nn.parallel.DistributedDataParallel(sepconv.convert(model))


def convert_then_shard(model, device):
    return shard(sepconv.convert(model), device)


def shard_then_convert(model, device):
    return sepconv.convert(shard(model, device))


def check(distribute, device):
    """Each rank trains on half of a batch, and must end as one process does on all of it."""
    torch.manual_seed(0)
    plain, batch = small_model().to(device), torch.randn(4, 3, 6, 7, device=device)
    model = distribute(copy.deepcopy(plain), device)
    rank, is_sharded = dist.get_rank(), isinstance(model, FSDPModule)
    assert len(train(model, batch.chunk(2)[rank])) >= 4 * STEPS
    train(plain, batch)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(*((ours.to_local(), theirs.chunk(2)[rank]) if is_sharded else (ours, theirs)))

    assert kernels_of(sepconv.revert(model), batch) == []
    assert not is_sharded or isinstance(model[4], FSDPModule)
    assert_close(model(batch), plain(batch))
    print(f"rank {rank} passed {distribute.__name__}", flush=True)


if __name__ == "__main__":
    device = torch.device(sys.argv[1])
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.init()  # or DeviceMesh would choose a GPU by rank
    dist.init_process_group("gloo")
    with tf32_set(False):
        for distribute in (ddp, convert_then_shard, shard_then_convert):
            check(distribute, device)
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # with gloo, Python's shutdown now and then aborts the process
