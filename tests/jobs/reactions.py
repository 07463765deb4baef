"""Jobs for what ncclwatch does about a verdict."""

import faulthandler
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist

import ncclwatch
from ncclwatch.demo.catalog import play
from tests.jobs.common import hold_until, init, my_rank, ones, start


def with_callback(name):
    def alert(verdict):
        with open("alerts", "a") as alerts:
            print(verdict.kind, verdict.culprits, verdict.report.split()[0], file=alerts)
        raise RuntimeError("the chat service is down")

    ncclwatch.enable(on_verdict=alert)
    play(name)


def ignores_sigterm(name):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    play(name)


def dies_unnoticed():
    """A child inherits the sockets, so that no connection closes, as on NCCL."""
    rank = start(timeout=3600)
    dist.barrier()
    if rank == 1:
        if os.fork() == 0:
            hold_until()
            os._exit(0)
        hold_until("die")
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(ones())


def garbage_long_ago():
    rank = start(ring_calls=64)
    dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == 2 else torch.float32))
    dist.barrier()
    hold_until()
    for _ in range(200):
        dist.all_reduce(ones())


def own_faulthandler(when):
    file = Path(f"fault-{my_rank()}").open("w")  # noqa: SIM115
    if when == "before":
        faulthandler.enable(file)
    ncclwatch.enable()
    if when == "after":
        faulthandler.enable(file)
    init()
    ncclwatch.disable()
    faulthandler._sigsegv()
