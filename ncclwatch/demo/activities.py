"""The same straggler, doing a different thing each time."""

import ctypes
import os
import pdb
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable

import torch
from torch.utils.data import DataLoader
from torch.utils.file_baton import FileBaton

from ncclwatch.demo.stage import average_gradients, join, scenario, timeout, wait_for_ever


def train(rank: int, chore_of_rank_1: Callable[[], object]) -> None:
    join()
    average_gradients()
    if rank == 1:
        chore_of_rank_1()
    average_gradients()


def read_samples(indexes: list[int]) -> None:
    wait_for_ever()


@scenario("straggler", [1], ranks=3)
def data_loader(rank: int) -> None:
    """A data loader worker of rank 1 never delivers its batch."""
    train(rank, lambda: list(DataLoader(range(8), num_workers=1, collate_fn=read_samples)))


@scenario("straggler", [1], ranks=3)
def checkpoint(rank: int) -> None:
    """Rank 1 saves a checkpoint to storage that has stopped taking data."""
    _unread, storage = os.pipe()
    train(rank, lambda: torch.save(torch.ones(1 << 20), os.fdopen(storage, "wb")))


@scenario("straggler", [1], ranks=3)
def compiling(rank: int) -> None:
    """Rank 1 builds an extension, and waits on a lock file that an earlier build left behind."""
    train(rank, lambda: FileBaton(__file__).wait())


@scenario("straggler", [1], ranks=3)
def lock(rank: int) -> None:
    """Rank 1 takes a lock that it already holds."""
    with (metrics := threading.Lock()):
        train(rank, lambda: metrics.acquire())


@scenario("straggler", [1], ranks=3)
def debugger(rank: int) -> None:
    """Rank 1 hits a forgotten breakpoint, at a prompt that nobody sees."""
    keyboard, screen = os.pipe()[0], os.pipe()[1]

    def inspect_loss() -> None:
        pdb.Pdb(stdin=os.fdopen(keyboard), stdout=os.fdopen(screen, "w")).set_trace()

    train(rank, inspect_loss)


@scenario("straggler", [1], ranks=3)
def stopped(rank: int) -> None:
    """Rank 1 gets SIGSTOP."""
    # A stopped process ignores its launcher's SIGTERM until it is resumed.
    resume = ["sh", "-c", f"sleep {timeout().seconds + 2}; kill -CONT $PPID"]

    def get_stopped() -> None:
        subprocess.Popen(resume, start_new_session=True)
        os.kill(os.getpid(), signal.SIGSTOP)

    train(rank, get_stopped)


@scenario("straggler", [1], ranks=3)
def uninterruptible(rank: int) -> None:
    """Rank 1 sleeps in the kernel, as it would on a dead file server."""

    def open_dataset() -> None:
        os.mkfifo(fifo := f"{tempfile.mkdtemp()}/dataset")
        release = f'sleep {timeout().seconds + 2}; : <> "$0"; rm -r "${{0%/*}}"'
        subprocess.Popen(["sh", "-c", release, fifo], start_new_session=True)
        # The kernel holds a parent in state D until its new child has opened its files.
        opening = (os.POSIX_SPAWN_OPEN, 0, fifo, os.O_RDONLY, 0)
        os.posix_spawnp("true", ["true"], {}, file_actions=[opening])

    train(rank, open_dataset)


@scenario("straggler", [1], ranks=3)
def computing(rank: int) -> None:
    """Rank 1 is in a loop that never converges."""

    def search() -> None:
        error = 1.0
        while error > 0:
            error = abs(error - 3)

    train(rank, search)


@scenario("straggler", [1], ranks=3)
def native_call(rank: int) -> None:
    """Rank 1 is in native code that holds the GIL."""
    train(rank, lambda: ctypes.PyDLL(None).sleep(3600))
