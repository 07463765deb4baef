"""For torchrun, mpirun and `mp.spawn`."""

import os
import sys

import torch
import torch.distributed as dist
from planted import hang_in_rank_1


def train(rank):
    store, *_ = next(dist.rendezvous("env://", rank, 2))
    # After a restart, Gloo would read the earlier attempt's addresses.
    store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    for step in range(3):
        hang_in_rank_1(step == 2)
        dist.all_reduce(torch.ones(4))


if __name__ == "__main__":
    if "spawn" in sys.argv:
        torch.multiprocessing.spawn(train, nprocs=2)
    else:
        train(int(os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"]))
