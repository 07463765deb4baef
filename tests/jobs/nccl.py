"""The fault scenarios on NCCL, for torchrun. Ranks may share one card.

With `gloo` as the second argument, those that need no GPU run on the CPU, to check the scripts.
"""

import os
import socket
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import ncclwatch

TIMEOUT_SECONDS = {"nccl": 40, "gloo": 12}
FOR_EVER_CYCLES = 1 << 60


def generate():
    client, _server = socket.socketpair()
    client.recv(1)


def straggler(rank, data):
    for step in (1, 2):
        if rank == 0 and step == 2:
            generate()
        dist.broadcast(data, src=0)
        dist.all_reduce(data)
        data.sum().item()


def mismatch(rank, data):
    dist.broadcast(data, src=0) if rank == 1 else dist.all_reduce(data)


def deadlock(rank, data):
    groups = [dist.new_group([0, 1], timeout=timeout()) for _ in range(2)]
    if rank < 2:
        for group in [*groups, *(groups if rank else groups[::-1])]:
            dist.all_reduce(data, group=group)
            data.sum().item()
    dist.all_reduce(data)


def crash(rank, data):
    if rank == 2:
        raise ValueError("bad batch")
    dist.all_reduce(data)


def endless_kernel(rank, data):
    if rank == 1:
        torch.cuda._sleep(FOR_EVER_CYCLES)
    dist.all_reduce(data)


def lazy_setup(rank, data):
    """A new group makes its communicator in its first call, where no watchdog looks."""
    group = dist.new_group(timeout=timeout())
    if rank == 1:
        generate()
    dist.all_reduce(data, group=group)


def graph(rank, data):
    dist.all_reduce(data)
    torch.cuda.synchronize()
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        dist.all_reduce(data)
    until = time.monotonic() + TIMEOUT_SECONDS["nccl"] / 2
    for _ in range(200):
        captured.replay()
        torch.cuda.synchronize()
    time.sleep(max(until - time.monotonic(), 0))  # past the threshold, with no call in sight
    del captured
    dist.all_reduce(data)


def numbering(rank, data):
    """Every kind of call that counts in a way of its own, and then one that times out."""
    size = dist.get_world_size()
    dist.all_gather([data.clone() for _ in range(size)], data)
    dist.all_gather_object([None] * size, rank)
    with dist._coalescing_manager():
        dist.all_reduce(data)
        dist.all_reduce(data.clone())
    ends = ((dist.isend, data, (rank + 1) % size), (dist.irecv, data.clone(), (rank - 1) % size))
    for work in dist.batch_isend_irecv([dist.P2POp(*end) for end in ends]):
        work.wait()
    dist.barrier()
    if rank == 0:
        generate()
    dist.all_reduce(data)


def timeout():
    return timedelta(seconds=TIMEOUT_SECONDS[dist.get_backend()])


def use_a_gpu(rank):
    if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
        # NCCL refuses two ranks on one card unless they seem to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_NET="Socket", NCCL_NVLS_ENABLE="0")
        os.environ.update(NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    # The watchdog waits four times this long between its message and the abort.
    os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "1000"
    torch.cuda.set_device(rank % torch.cuda.device_count())


def main(scenario, backend):
    rank = int(os.environ["RANK"])
    if backend == "nccl":
        use_a_gpu(rank)
    ncclwatch.enable()
    dist.init_process_group(backend, timeout=timedelta(minutes=5))
    data = torch.zeros(112, dtype=torch.int64, device="cuda" if backend == "nccl" else "cpu")
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timeout())
    globals()[scenario](rank, data)
    data.sum().item()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
