"""Ranks make calls that do not belong together."""

import torch
import torch.distributed as dist

from ncclwatch.demo.stage import average_gradients, join, scenario, timeout


@scenario("mismatch", [2])
def wrong_op(rank: int) -> None:
    """Rank 2 broadcasts while the others all-reduce."""
    join()
    if rank == 2:
        dist.broadcast(torch.ones(1024), src=0)
    else:
        average_gradients()


@scenario("mismatch", [3])
def wrong_size(rank: int) -> None:
    """Rank 3's tensor is too long, and Gloo aborts an innocent rank that receives it."""
    join()
    dist.all_reduce(torch.ones(4096 if rank == 3 else 1024))
    dist.barrier()


@scenario("mismatch", [1])
def wrong_dtype(rank: int) -> None:
    """Rank 1 adds integers to the others' floats, and the job runs on with garbage."""
    join()
    dist.all_reduce(torch.ones(8, dtype=torch.int32 if rank == 1 else torch.float32))
    for _ in range(5):
        average_gradients()


@scenario("mismatch", [3])
def wrong_root(rank: int) -> None:
    """Rank 3 expects the broadcast from rank 1, and the others from rank 0."""
    join()
    dist.broadcast(torch.ones(8), src=1 if rank == 3 else 0)
    dist.barrier()


@scenario("mismatch", [0])
def wrong_reduce_op(rank: int) -> None:
    """Rank 0 takes the maximum while the others sum, and the job ends without an error."""
    join()
    dist.all_reduce(torch.ones(8), dist.ReduceOp.MAX if rank == 0 else dist.ReduceOp.SUM)
    average_gradients()


@scenario("mismatch", [1])
def wrong_splits(rank: int) -> None:
    """Rank 1 routes its tokens unevenly, and the others expect even shares."""
    join()
    sent = [5, 4, 3, 4] if rank == 1 else [4, 4, 4, 4]
    dist.all_to_all_single(torch.empty(16), torch.ones(16), [4, 4, 4, 4], sent)
    dist.barrier()


@scenario("mismatch", [2])
def skipped_call(rank: int) -> None:
    """Rank 2 skips one all-reduce in step 3, and its look-alike calls pair up until the end."""
    join()
    loss, accuracy = torch.ones(1), torch.ones(1)
    for step in range(20):
        if (rank, step) != (2, 3):
            dist.all_reduce(loss)
        dist.all_reduce(accuracy)
    dist.barrier()


@scenario("mismatch", [0])
def added_call(rank: int) -> None:
    """Rank 0 alone all-reduces a metric for its log, and is left over at the end."""
    join()
    loss, accuracy = torch.ones(1), torch.ones(1)
    for step in range(20):
        dist.all_reduce(loss)
        if (rank, step) == (0, 5):
            dist.all_reduce(torch.ones(1))
        dist.all_reduce(accuracy)


@scenario("mismatch", [2], ranks=3)
def skipped_new_group(rank: int) -> None:
    """Rank 2 leaves out the making of a group that it is no member of."""
    join()
    if rank < 2:
        average_gradients(dist.new_group([0, 1], timeout()))
    average_gradients(dist.new_group([0, 1, 2], timeout()))
