"""The ways in which scripts turn ncclwatch on and off, fork, and end."""

import os
import signal
import sys
import threading

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed import destroy_process_group, init_process_group
from torch.utils.data import DataLoader

import ncclwatch
from tests.jobs.common import hold_until, init, let_gloo_settle, my_rank, ones, report, start


def enabled(when):
    if "before" in when:
        ncclwatch.enable()
    init()
    dist.barrier()
    if "after" in when:
        ncclwatch.enable()
    dist.all_reduce(ones())
    dist.destroy_process_group()


def enabled_at_different_times():
    if my_rank() == 0:
        ncclwatch.enable()
    init()
    dist.barrier()
    ncclwatch.enable()
    dist.all_reduce(ones())


def imported_before_enable():
    ncclwatch.enable()
    init_process_group("gloo")
    let_gloo_settle()
    destroy_process_group()


def toggled(pause):
    originals = [dist.new_group, vars(dist.Work)["wait"], threading.active_count()]
    start()
    dist.all_reduce(ones(1))
    ncclwatch.disable()
    ncclwatch.disable()
    assert originals == [dist.new_group, vars(dist.Work)["wait"], threading.active_count()]
    assert "BackendSelect" not in torch._C._dispatch_dump("c10d::allreduce_")
    dist.all_reduce(ones(2))
    if pause:
        report("disabled")
        hold_until()
    ncclwatch.enable()
    dist.all_reduce(ones(3))


def one_rank_disables():
    if start(stall_seconds=1) == 0:
        ncclwatch.disable()
    for _ in range(3):
        dist.all_reduce(ones())
    if my_rank() == 0:
        hold_until()
    dist.barrier()


def several_worlds():
    ncclwatch.enable()
    for world in range(3):
        store = dist.FileStore(f"store-{world}", 2)
        dist.init_process_group("gloo", store=store, rank=my_rank(), world_size=2)
        dist.all_reduce(ones())
        let_gloo_settle()
        dist.destroy_process_group()


def loads_data():
    start()
    for batch in DataLoader(range(4), num_workers=2, worker_init_fn=lambda _: ncclwatch.enable()):
        dist.all_reduce(batch)


def _forked_rank(rank, fails):
    dist.init_process_group(
        "gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2
    )
    dist.all_reduce(ones())
    dist.barrier()
    if fails and rank == 1:
        raise ValueError("bad batch")


def forks_its_ranks(fails):
    del os.environ["RANK"], os.environ["WORLD_SIZE"], os.environ["MASTER_PORT"]
    ncclwatch.enable()
    torch.multiprocessing.start_processes(_forked_rank, (fails,), nprocs=2, start_method="fork")


def never_distributed():
    ncclwatch.enable()
    ones().sum()


def ends(how):
    start()
    dist.barrier()
    if my_rank() == 1:
        hold_until()
        if how == "raise":
            raise ValueError("bad batch")
        if how == "exit":
            sys.exit(0)
        os.kill(os.getpid(), getattr(signal, how))
    dist.all_reduce(ones())


def waits_in_line():
    start()
    dist.all_reduce(ones())
    report("running")
    hold_until()


def steps_until_released():
    start(stall_seconds=1.5)
    report("running")
    released = torch.zeros(1)
    while not released:
        released += os.path.exists("release")
        dist.all_reduce(released)


def notes_prctl():
    from ncclwatch.capture import sidecar_launch

    calls = []
    sidecar_launch.prctl = lambda option, pid, *_: calls.append([option, pid.value])
    start()
    report(calls[-1])
    hold_until()
