"""The job advances, at the pace of its slowest rank."""

import time

import torch
import torch.distributed as dist

from ncclwatch.demo.stage import average_gradients, join, own_group, scenario


@scenario("slow", [2])
def slow_rank(rank: int) -> None:
    """Rank 2 of a 2-D parallel job loads slowly, which makes its partner late as well."""
    join()
    tensor, data = own_group([0, 1], [2, 3]), own_group([0, 2], [1, 3])
    for _ in range(40):
        time.sleep(0.1 if rank == 2 else 0.02)
        dist.all_reduce(torch.ones(64), group=tensor)
        average_gradients(data)


@scenario("slow", [1], ranks=3)
def slow_stage(rank: int) -> None:
    """The middle stage of a pipeline takes five times as long as the others."""
    join()
    for _ in range(40):
        if rank > 0:
            dist.recv(torch.empty(64), rank - 1)
        time.sleep(0.1 if rank == 1 else 0.02)
        if rank < 2:
            dist.send(torch.ones(64), rank + 1)
