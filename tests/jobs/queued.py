"""Run the NCCL path on the CPU.

Gloo with one thread finishes its work in order, as NCCL does, and its Flight Recorder keeps the
same `pg_status`. So it can pass for NCCL, with torch's own counters underneath.
"""

import json

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

import ncclwatch
from tests.jobs.common import STALL_SECONDS, hold_until, init, ones, report
from tests.jobs.hangs import ask_silent_server, sleep_for_ever


def gloo_in_order(store, rank, size, timeout):
    options = c10d.ProcessGroupGloo._Options()
    options._devices = [c10d.ProcessGroupGloo.create_device(interface="lo")]
    options._threads, options._timeout = 1, timeout
    return c10d.ProcessGroupGloo(store, rank, size, options)


def start_as_nccl(status="live"):
    c10d.ProcessGroupNCCL = c10d.ProcessGroupGloo
    c10d.ProcessGroupGloo.uid = 0
    c10d._dump_nccl_trace_json = {
        "live": c10d._dump_fr_trace_json,
        "empty": lambda *_: json.dumps({"pg_status": {}}),
        "absent": None,
    }[status]
    dist.Backend.register_backend("ordered", gloo_in_order, devices=["cpu"])
    ncclwatch.enable(stall_seconds=STALL_SECONDS)
    rank = init(backend="ordered")
    dist.barrier()
    return rank


def item():
    """Stands for `loss.item()`, where a GPU job's host blocks."""
    sleep_for_ever()


def run_ahead(status):
    if start_as_nccl(status) == 1:
        ask_silent_server()
    for _ in range(4):
        dist.all_reduce(ones(), async_op=True)
    item()


def idle_after_unwaited_work(status):
    start_as_nccl(status)
    for _ in range(3):
        dist.all_reduce(ones(), async_op=True)
    report("issued")
    hold_until()


def mixes_in_transfers():
    rank = start_as_nccl()
    dist.all_reduce(ones())
    (dist.recv if rank else dist.send)(ones(), 1 - rank)
    dist.all_reduce(ones())
    report("issued")
    hold_until()


def unseen_call():
    start_as_nccl()
    dist.group.WORLD._get_backend(torch.device("cpu")).allreduce([ones()]).wait()
    dist.all_reduce(ones())
    report("issued")
    hold_until()


def captures_a_graph():
    """Only rank 0 has got as far as its capture."""
    if start_as_nccl() == 0:
        torch.cuda.is_initialized = torch.cuda.is_current_stream_capturing = lambda: True
        dist.all_reduce(ones(), async_op=True)
    report("issued")
    hold_until()
