"""A job to look at while it runs."""

import os
import time

import torch.distributed as dist

from tests.jobs.common import ones, report, start_watching
from tests.jobs.hangs import ask_silent_server


def steps_then_hangs():
    rank, steps, released = start_watching(), 0, ones(1) * 0
    while not released.item():
        time.sleep(0.02)
        released += os.path.exists("release")
        dist.all_reduce(released)
        if (steps := steps + 1) == 10:
            report("running")
    if rank == 1:
        ask_silent_server()
    dist.barrier()
