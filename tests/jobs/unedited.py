"""A script that knows nothing of ncclwatch, unless it is told to."""

import socket
import sys
from datetime import timedelta

import torch
import torch.distributed as dist


def ask_reward_server():
    (pair := socket.socketpair())[0].recv(1)
    return pair


def train(rank=-1, store=None):
    place = {"init_method": store, "rank": rank, "world_size": 2} if store else {}
    dist.init_process_group("gloo", **place)
    dist.barrier()
    if sys.argv[1] != "enables":
        pair = dist.new_group(timeout=timedelta(seconds=6))
        if dist.get_rank() == 1:
            ask_reward_server()
        dist.all_reduce(torch.ones(4), group=pair)
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "enables":
        import ncclwatch

        ncclwatch.enable(dir=sys.argv[2])
    if sys.argv[1] == "spawn":
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
        torch.multiprocessing.spawn(train, (address,), nprocs=2)
    else:
        train()
