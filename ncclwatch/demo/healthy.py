"""Jobs that look wrong and are right."""

import atexit
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import ncclwatch
from ncclwatch.demo.stage import average_gradients, join, scenario, timeout

# Longer than a proof needs, and shorter than a stall.
PAUSE_SECONDS = 2.5


@scenario("healthy", timeout=16)
def long_checkpoint(rank: int) -> None:
    """Rank 0 stalls the others for half of the timeout, and comes back."""
    join()
    if rank == 0:
        time.sleep(timeout().seconds / 2)
    dist.barrier()
    average_gradients()


@scenario("healthy")
def rejected_call(rank: int) -> None:
    """The backend refuses a call on rank 1 alone, and the script catches the error."""
    join()
    if rank == 1:
        with suppress(RuntimeError, ValueError):
            dist.all_gather([torch.empty(4)], torch.ones(4))
    for _ in range(3):
        average_gradients()
        dist.broadcast(torch.ones(8), src=0)


@scenario("healthy")
def late_enable(rank: int) -> None:
    """Rank 2 turns ncclwatch on only after some calls, sends among them."""
    if rank != 2:
        ncclwatch.enable()
    dist.init_process_group("gloo", timeout=timeout())
    for step in range(6):
        if step == 3:
            ncclwatch.enable()
        if rank in (1, 2):
            (dist.send if rank == 1 else dist.recv)(torch.ones(step + 1), 3 - rank)
        dist.broadcast(torch.ones(step + 1), src=0)
        average_gradients()


@scenario("healthy", ranks=2, timeout=40)
def opposite_orders(rank: int) -> None:
    """The ranks start async calls on two groups in opposite orders, with a pause between."""
    join()
    groups = [dist.new_group(timeout=timeout()) for _ in range(2)]
    first = dist.all_reduce(torch.ones(8), group=groups[rank], async_op=True)
    time.sleep(PAUSE_SECONDS)
    second = dist.all_reduce(torch.ones(8), group=groups[1 - rank], async_op=True)
    first.wait()
    second.wait()


@scenario("healthy")
def two_branches(rank: int) -> None:
    """The root of a broadcast calls it from another line than the rest, and they take turns."""
    join()
    for step in range(12):
        if rank == step % 4:
            dist.broadcast(torch.ones(8), src=rank)
        else:
            dist.broadcast(torch.empty(8), src=step % 4)


@scenario("healthy")
def uneven_sizes(rank: int) -> None:
    """Each rank has its own sizes in an all-to-all, and only roots fill a gather and a scatter."""
    join()
    sent, received = [rank + 1] * 4, [1, 2, 3, 4]
    dist.all_to_all_single(torch.empty(10), torch.ones(sum(sent)), received, sent)
    parts = [torch.ones(2) for _ in range(4)] if rank == 0 else None
    dist.gather(torch.ones(2), parts, dst=0)
    dist.scatter(torch.empty(2), parts, src=0)
    dist.all_gather_object([None] * 4, "token " * rank)


@scenario("healthy")
def ddp_join(rank: int) -> None:
    """The ranks have different numbers of batches, under DDP's join()."""
    join()
    model = DistributedDataParallel(torch.nn.Linear(8, 8))
    with Join([model]):
        for batch in torch.ones(2 + 3 * rank, 8):
            model(batch).sum().backward()


@scenario("healthy", ranks=2, timeout=40)
def early_receives(rank: int) -> None:
    """Both ranks post a receive long before they send."""
    join()
    incoming = dist.irecv(torch.empty(8), 1 - rank)
    time.sleep(PAUSE_SECONDS)
    dist.send(torch.ones(8), 1 - rank)
    incoming.wait()


@scenario("healthy", ranks=2)
def listener_threads(rank: int) -> None:
    """On both ranks a thread blocks in a receive, while the main thread is yet to send."""
    join()
    listener = threading.Thread(target=dist.recv, args=(torch.empty(1), 1 - rank))
    listener.start()
    time.sleep(timeout().seconds / 2)
    dist.send(torch.ones(1), 1 - rank)
    listener.join()


@scenario("healthy")
def handled_errors(rank: int) -> None:
    """A background task fails on rank 3, which goes on from its `except` block."""
    join()
    try:
        ThreadPoolExecutor().submit(divmod, 1, 3 - rank).result()
    except ZeroDivisionError:
        average_gradients()
    else:
        average_gradients()


@scenario("healthy")
def noisy_steps(rank: int) -> None:
    """Step times vary tenfold, and no rank is slower than another."""
    join()
    noise = random.Random(rank)
    for _ in range(60):
        time.sleep(noise.uniform(0.005, 0.05))
        average_gradients()


@scenario("healthy", ranks=2, timeout=40)
def limited_waits(rank: int) -> None:
    """The ranks wait for each other's calls, give up after a while, and make the other call."""
    join()
    groups = [dist.new_group(timeout=timeout()) for _ in range(2)]
    first = dist.all_reduce(torch.ones(8), group=groups[rank], async_op=True)
    with suppress(RuntimeError):
        first.wait(timedelta(seconds=2 * PAUSE_SECONDS))
    dist.all_reduce(torch.ones(8), group=groups[1 - rank])
    first.wait()


@scenario("healthy", ranks=2, timeout=40)
def work_at_exit(rank: int) -> None:
    """Rank 0 saves in an exit handler after its script has ended, and rank 1 waits for it."""

    def save_and_meet() -> None:
        time.sleep(2 * PAUSE_SECONDS * (rank == 0))
        dist.barrier()
        dist.destroy_process_group()

    join()
    atexit.register(save_and_meet)
    sys.exit()
