"""The demo's hang on NCCL, for torchrun. Ranks may share one card."""

import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

import ncclwatch


def generate():
    client, _server = socket.socketpair()
    client.recv(1)


def main():
    rank = int(os.environ["RANK"])
    if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
        # NCCL refuses two ranks on one card unless they seem to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_NET="Socket", NCCL_NVLS_ENABLE="0")
        os.environ.update(NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    # The watchdog waits four times this long between its message and the abort.
    os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "1000"
    torch.cuda.set_device(rank % torch.cuda.device_count())
    ncclwatch.enable()
    dist.init_process_group("nccl", timeout=timedelta(seconds=60))
    completions = torch.zeros(112, dtype=torch.int64, device="cuda")
    dist.barrier()
    for step in (1, 2):
        if rank == 0 and step == 2:
            generate()
        dist.broadcast(completions, src=0)
        dist.all_reduce(completions)
        completions.sum().item()


if __name__ == "__main__":
    main()
