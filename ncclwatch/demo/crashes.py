"""One rank fails, and the others fail or hang because of it."""

import ctypes
import os
import resource
import signal
import time

import torch.distributed as dist

import ncclwatch
from ncclwatch.demo.stage import average_gradients, join, scenario


def check_batch(is_empty: bool) -> None:
    if is_empty:
        raise ValueError("the batch has no tokens")


@scenario("crash", [2])
def exception(rank: int) -> None:
    """Rank 2 raises in the third step."""
    join()
    for step in range(5):
        check_batch((rank, step) == (2, 2))
        average_gradients()


@scenario("crash", [1])
def segfault(rank: int) -> None:
    """Rank 1 reads a null pointer in native code."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    join()
    if rank == 1:
        ctypes.string_at(0)
    average_gradients()


@scenario("crash", [3])
def killed(rank: int) -> None:
    """Rank 3 gets SIGKILL, as from the kernel when memory runs out."""
    join()
    for step in range(5):
        time.sleep(0.5)
        if (rank, step) == (3, 2):
            os.kill(os.getpid(), signal.SIGKILL)
        average_gradients()


@scenario("crash", [1])
def crash_before_joining(rank: int) -> None:
    """Rank 1 raises before init_process_group."""
    ncclwatch.enable()
    check_batch(rank == 1)
    join()


@scenario("crash", [2])
def hang_in_teardown(rank: int) -> None:
    """Rank 2 raises, and hangs in the barrier of its `finally` block with the error unprinted."""
    join()
    try:
        for step in range(5):
            check_batch((rank, step) == (2, 2))
            average_gradients()
    finally:
        dist.barrier()
