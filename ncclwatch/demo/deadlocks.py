"""Ranks wait for each other."""

import threading

import torch
import torch.distributed as dist

from ncclwatch.demo.stage import average_gradients, join, scenario, timeout


@scenario("deadlock", [0, 1, 2])
def crossed_groups(rank: int) -> None:
    """Ranks 0 to 2 each begin with another of their shared groups. Rank 3 only waits for them."""
    join()
    pairs = [dist.new_group([n, (n + 1) % 3], timeout()) for n in range(3)]
    if rank < 3:
        average_gradients(pairs[rank])
        average_gradients(pairs[rank - 1])
    dist.barrier()


@scenario("deadlock", [0, 1], ranks=2)
def crossed_threads(rank: int) -> None:
    """Two threads share a lock around their collectives, and another one wins on each rank."""
    join()
    metrics, lock = dist.new_group(timeout=2 * timeout()), threading.Lock()

    taken = threading.Event()

    def under_lock(goes_first: bool, group: object) -> None:
        if not goes_first:
            taken.wait()
        with lock:
            taken.set()
            average_gradients(group)

    threading.Thread(target=under_lock, args=(rank == 1, metrics), name="logger").start()
    under_lock(rank == 0, None)


@scenario("deadlock", [0, 1, 2, 3])
def receive_first(rank: int) -> None:
    """Every rank of a ring receives before it sends."""
    join()
    dist.recv(torch.empty(8), src=(rank - 1) % 4)
    dist.send(torch.ones(8), dst=(rank + 1) % 4)


@scenario("deadlock", [0, 1], ranks=2)
def crossed_batches(rank: int) -> None:
    """Two pipeline stages each wait for a batch of receives before their batch of sends."""
    join()
    for transfer in (dist.irecv, dist.isend):
        batch = [dist.P2POp(transfer, torch.ones(size), 1 - rank) for size in (8, 16)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
