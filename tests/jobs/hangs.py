"""Jobs with one planted straggler."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

import ncclwatch
from tests.jobs.common import (
    STALL_SECONDS,
    backend_count,
    hold_until,
    init,
    my_rank,
    ones,
    start,
    start_watching,
    wait_for_sidecar,
)


def sleep_for_ever():
    time.sleep(3600)


def ask_silent_server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname()).recv(1)


def hold_the_gil():
    ctypes.PyDLL(None).sleep(3600)


def spin_on_a_crowded_core():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    rival = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): pass"
    subprocess.Popen([sys.executable, "-c", rival, str(os.getpid())])
    os.nice(13)  # a twentieth of the core
    spin()


def spin():
    while True:
        pass


def stop_self():
    os.kill(os.getpid(), signal.SIGSTOP)


class StuckDataset(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 2:
            sleep_for_ever()
        return index


def read_batches():
    list(DataLoader(StuckDataset(), num_workers=2))


def wait_for_thread():
    ThreadPoolExecutor().submit(ask_silent_server).result()


def share_completions():
    dist.broadcast(torch.zeros(112, dtype=torch.int64), src=0)


def broadcast_hang(fault, culprit=0, timeout=300, earlier_calls=2):
    rank = start_watching(timeout)
    for _ in range(earlier_calls):
        dist.all_reduce(ones())
    if rank == culprit:
        globals()[fault]()
    share_completions()
    dist.all_reduce(ones())


def hang_under_default_threshold(timeout):
    start(timeout)
    wait_for_sidecar()
    dist.barrier()
    Path(f"started-{my_rank()}").touch()
    try:
        if my_rank() == 1:
            hold_until()
        dist.all_reduce(ones())
    finally:
        dist.destroy_process_group()


def stop_once_inside():
    while backend_count() < 2:
        time.sleep(0.02)
    stop_self()


def stopped_inside_the_call():
    rank = start_watching()
    if rank == 1:
        threading.Thread(target=stop_once_inside).start()
    else:
        hold_until("stopped")
    dist.all_reduce(ones())


def hang_on_quiet_group():
    """Ranks 0 and 1 wrap their rings on a group of their own after the last world call."""
    rank = start_watching(ring_calls=64)
    pair = dist.new_group([0, 1])
    dist.all_reduce(ones())
    for _ in range(500 if rank < 2 else 0):
        dist.all_reduce(ones(), group=pair)
    if rank == 1:
        sleep_for_ever()
    dist.all_reduce(ones())


def run_ahead(blocked_in):
    """The waiters are far past the call that hangs, as a GPU job's hosts are."""
    rank = start_watching()
    if rank == 2:
        ask_silent_server()
    works = [dist.all_reduce(ones(), async_op=True) for _ in range(5)]
    if blocked_in == "user code":
        sleep_for_ever()
    works[-1].wait()


def ddp_hang():
    rank = start_watching()
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    for step in range(4):
        if rank == 1 and step == 3:
            sleep_for_ever()
        model(ones()).sum().backward()


def chain_through_groups():
    rank = start_watching()
    pair = dist.new_group([1, 2])
    if rank == 0:
        dist.recv(ones(), src=1, tag=7)
    elif rank == 1:
        dist.all_reduce(ones(), group=pair)
    elif rank == 2:
        sleep_for_ever()
    dist.barrier()


def late_enable_after_sends():
    """Gloo's counter has drifted apart by the time that the ranks enable."""
    rank = init()
    for _ in range(3):
        if rank == 0:
            dist.send(ones(), dst=1)
        elif rank == 1:
            dist.recv(ones(), src=0)
    ncclwatch.enable(stall_seconds=STALL_SECONDS)
    dist.barrier()
    if rank == 0:
        sleep_for_ever()
    share_completions()


def never_reaches(function):
    ncclwatch.enable(stall_seconds=STALL_SECONDS)
    if my_rank() == 1 and function == "init_process_group":
        sleep_for_ever()
    init()
    if my_rank() == 1:
        sleep_for_ever()
    dist.new_group([0, 1])
    dist.barrier()


def monitored_barrier_names_nobody():
    if start() == 1:
        sleep_for_ever()
    dist.monitored_barrier(timeout=timedelta(seconds=1.5))


def save_checkpoint(step):
    if step == 0:
        hold_until()
        time.sleep(1)
    else:
        time.sleep(STALL_SECONDS + 0.8)


def checkpoints_then_hang():
    rank = start_watching()
    for step in range(3):
        if rank == 0:
            save_checkpoint(step)
        dist.barrier()
        time.sleep(0.7)
    if rank == 0:
        ask_silent_server()
    dist.barrier()


def stall_that_resolves():
    if start_watching() == 0:
        hold_until()
    dist.all_reduce(ones())
    dist.destroy_process_group()
