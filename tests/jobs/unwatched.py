"""Jobs that never import ncclwatch. Run as a module, it is one rank under torchrun."""

import os
import pickle
import socket
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.utils.data import DataLoader


def ask_reward_server():
    client, _server = socket.socketpair()
    client.recv(1)


def hang(waits_in="all_reduce"):
    dist.init_process_group("gloo")
    batches = iter(DataLoader(range(99), num_workers=1))
    next(batches)
    dist.barrier()
    Path(f"ready-{dist.get_rank()}").write_text(str(os.getpid()))
    while waits_in == "short steps":
        time.sleep(0.2 if dist.get_rank() == 1 else 0)
        dist.all_reduce(torch.ones(9))
    if dist.get_rank() == 1 and waits_in != "nothing":
        ask_reward_server()
    while waits_in == "nothing":
        dist.all_reduce(torch.ones(9))
    if waits_in == "own line":
        dist.all_reduce(torch.ones(9), async_op=True).wait()
    dist.all_reduce(torch.ones(9))


def dumps_after(fault):
    """Each rank leaves Gloo's own dump, as a pickle and as JSON."""
    os.environ["TORCH_FR_BUFFER_SIZE"] = "16"
    dist.init_process_group("gloo")
    rank, limit = dist.get_rank(), timedelta(seconds=2)
    pair = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])[0]
    for _ in range(12):
        dist.all_gather([torch.ones(2), torch.ones(2)], torch.ones(2), group=pair)
        dist.broadcast(torch.ones(3), 0)
        dist.gather(torch.ones(1), [torch.ones(1)] * 4 if rank == 0 else None)
        dist.barrier()
    # Only now that every rank is done with the healthy calls may a timeout be short.
    Path(f"done-{rank}").touch()
    while len(list(Path().glob("done-*"))) < 4:
        time.sleep(0.01)
    if fault != "none":
        dist.distributed_c10d._set_pg_timeout(limit)
        dist.distributed_c10d._set_pg_timeout(limit, pair)
    if rank != 3 or fault not in ("straggler", "chain"):
        with suppress(RuntimeError):
            if fault == "chain" and rank == 2:
                dist.all_reduce(torch.ones(4), group=pair)
            elif fault == "mismatch" and rank == 1:
                dist.broadcast(torch.ones(4), 0)
            else:
                dist.all_reduce(torch.ones(4))
    # Gloo retires a call just after it has finished.
    while not all(entry["retired"] for entry in pickle.loads(c10d._dump_fr_trace())["entries"]):
        time.sleep(0.01)
    for folder, dump in (("pickle", c10d._dump_fr_trace), ("json", c10d._dump_fr_trace_json)):
        Path(folder).mkdir(exist_ok=True)
        Path(f"{folder}/trace_{rank}").write_bytes(dump())
    Path(f"ready-{rank}").touch()
    time.sleep(3600)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    hang()
