"""Jobs on several hosts, with two ranks on each."""

import atexit
import os
import time
from pathlib import Path

import torch.distributed as dist

from tests.jobs.common import hold_until, ones, report, start
from tests.jobs.hangs import ask_silent_server, sleep_for_ever
from tests.jobs.hosts import move_to


def with_fault(place, fault=None, culprits=()):
    move_to(*place)
    rank = start(stall_seconds=3)
    for _ in range(300):
        dist.all_reduce(ones())
    report("running")
    steps_until_released()
    if rank in culprits:
        faults = {"stuck": ask_silent_server, "other op": dist.barrier}
        faults.get(fault, lambda: hold_until("resume"))()
    dist.all_reduce(ones())
    dist.destroy_process_group()


def steps_until_released():
    released = ones(1) * 0
    while not released.item():
        time.sleep(0.05)
        released += os.path.exists("release")
        dist.all_reduce(released)


def crashes_unnoticed(place):
    """As on NCCL, nothing tells the others that a rank has died."""
    move_to(*place)
    atexit.register(sleep_for_ever)  # Gloo's teardown would tell them
    atexit.register(Path("ended").touch)
    rank = start(stall_seconds=3)
    dist.barrier()
    if rank >= 2 and os.fork() == 0:
        sleep_for_ever()  # it keeps the sockets open
    report("running")
    hold_until()
    if rank == 3:
        raise ValueError("bad batch")
    if rank == 2:
        sleep_for_ever()
    dist.all_reduce(ones())


def reduces_when_released(place):
    move_to(*place)
    start(stall_seconds=3)
    dist.barrier()
    time.sleep(0.3)  # the barrier's last messages are still on their way
    report("running")
    hold_until()
    dist.all_reduce(ones())


def stalls_unheard_then_deadlocks(place):
    """Node 1 keeps making calls of its own, and so does not answer the first round."""
    move_to(*place)
    rank = start(stall_seconds=3)
    own = dist.new_subgroups(1)[0]
    report("running")
    hold_until()
    while rank >= 2 and not os.path.exists("resume"):
        dist.barrier(own)
        time.sleep(0.1)
    dist.barrier()
    dist.recv(ones(), (rank + 2) % 4)
