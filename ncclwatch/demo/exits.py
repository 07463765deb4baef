"""A rank leaves while the others still need it."""

import torch
from torch.nn.parallel import DistributedDataParallel

from ncclwatch.demo.stage import average_gradients, join, scenario


@scenario("exited", [3])
def uneven_data(rank: int) -> None:
    """Rank 3 has one batch fewer than the others under DDP."""
    join()
    model = DistributedDataParallel(torch.nn.Linear(8, 8))
    for batch in torch.ones(19, 8)[rank::4]:
        model(batch).sum().backward()


@scenario("exited", [1])
def early_break(rank: int) -> None:
    """Rank 1 alone decides to stop early."""
    join()
    for step in range(10):
        average_gradients()
        if (rank, step) == (1, 4):
            break
