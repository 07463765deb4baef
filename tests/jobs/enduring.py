"""A long job, and short ones."""

import gc
import os
from pathlib import Path

import psutil
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

import ncclwatch
from tests.jobs.common import init, ones, report, start
from tests.jobs.recorded import network, train


def soak(calls, readings):
    start()
    tensor, usage = ones(), []
    for step in range(readings):
        for number in range(calls // readings // 4):
            ncclwatch.label(step=step, part=number // 100) if number % 100 == 0 else None
            dist.all_reduce(tensor)
            dist.broadcast(tensor, 0, async_op=True).wait()
            functional.wait_tensor(functional.all_reduce(tensor, "sum", dist.group.WORLD))
            dist.barrier()
        gc.collect()
        usage.append(_usage())
    report(usage)


def _usage():
    spools = Path(os.environ["NCCLWATCH_SPOOL_DIR"])
    sidecar = psutil.Process(int(next(spools.glob("*/*/sidecar")).read_text()))
    files = [*spools.rglob("*"), *Path(os.environ["NCCLWATCH_DIR"]).rglob("*")]
    return {
        "rank memory": psutil.Process().memory_info().rss,
        "sidecar memory": sidecar.memory_info().rss,
        "rank descriptors": psutil.Process().num_fds(),
        "sidecar descriptors": sidecar.num_fds(),
        "disk": sum(file.stat().st_size for file in files),
    }


def short(ending, watched=True):
    if watched:
        ncclwatch.enable()
    init()
    train(DistributedDataParallel(network()))
    if "unwaited" in ending:
        dist.all_reduce(ones(), async_op=True)
        functional.all_reduce(ones(), "sum", dist.group.WORLD)
    if "destroy" in ending:
        dist.destroy_process_group()
