"""A live rank never arrives, and the waits spread from it."""

import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import torch.distributed as dist

import ncclwatch
from ncclwatch.demo.stage import average_gradients, join, own_group, scenario, wait_for_ever


@scenario("straggler", [5], ranks=8, timeout=20)
def chain(rank: int) -> None:
    """Rank 5 stops, and tensor, expert, pipeline and data parallel groups pass the wait on."""
    join()
    tensor = own_group([0, 1], [2, 3], [4, 5], [6, 7])
    experts = own_group([0, 3], [1, 2], [4, 7], [5, 6])
    data = own_group([0, 2], [1, 3], [4, 6], [5, 7])
    activations = torch.ones(64)
    for step in range(3):
        if rank < 4:
            dist.send(activations, rank + 4)
            dist.recv(activations, rank + 4)
        else:
            dist.recv(activations, rank - 4)
            if (rank, step) == (5, 2):
                wait_for_ever()
            dist.all_reduce(activations, group=tensor)
            dist.all_to_all_single(torch.empty(64), activations, group=experts)
            dist.send(activations, rank - 4)
        average_gradients(data)


@scenario("straggler", [1, 2])
def two_stragglers(rank: int) -> None:
    """Ranks 1 and 2 are stuck in different places, each holding up a group of its own."""
    join()
    pair = own_group([0, 1], [2, 3])
    if rank == 1:
        wait_for_ever()
    if rank == 2:
        queue.Queue[int]().get()
    average_gradients(pair)


@scenario("straggler", [2])
def late_to_init(rank: int) -> None:
    """Rank 2 never reaches init_process_group."""
    ncclwatch.enable()
    if rank == 2:
        wait_for_ever()
    join()


@scenario("straggler", [3])
def late_to_new_group(rank: int) -> None:
    """Rank 3 never reaches new_group."""
    join()
    if rank == 3:
        wait_for_ever()
    average_gradients(own_group([0, 1], [2, 3]))
    dist.barrier()


@scenario("straggler", [1])
def labels(rank: int) -> None:
    """Rank 1 stops in the evaluation of step 7, and the script's labels say so."""
    join()
    for step in range(10):
        ncclwatch.label(step=step)
        with ncclwatch.label(phase="evaluate"):
            if (rank, step) == (1, 7):
                wait_for_ever()
        average_gradients()


@scenario("straggler", [2])
def dead_thread(rank: int) -> None:
    """An error ends rank 2's prefetch thread, and the rank waits for its next batch."""
    join()
    batches = queue.Queue[float]()

    def prefetch() -> None:
        for length in (4, 0 if rank == 2 else 4):
            batches.put(1 / length)

    threading.Thread(target=prefetch, name="prefetch").start()
    for _ in range(2):
        batches.get()
        average_gradients()


@scenario("straggler", [0])
def dropped_callback(rank: int) -> None:
    """A future's callback raises on rank 0, and never sets the event that the rank waits for."""
    join()
    scored = threading.Event()

    def store_reward(reply: Future[dict[str, float]]) -> None:
        torch.tensor(reply.result()["reward"])
        scored.set()

    reply = {"error": 503.0} if rank == 0 else {"reward": 1.0}
    ThreadPoolExecutor().submit(reply.copy).add_done_callback(store_reward)
    scored.wait()
    average_gradients()
