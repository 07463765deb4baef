"""The shape of a GRPO step: rank 0 asks a server for completions and broadcasts them.

The server accepts the second request and never answers it.
"""

import socket
from datetime import timedelta

import torch
import torch.distributed as dist

import ncclwatch

TIMEOUT_SECONDS = 20
COMPLETIONS = 112


def generate(step: int) -> torch.Tensor:
    client, server = socket.socketpair()
    if step == 1:
        server.sendall(b"x" * COMPLETIONS)
    reply = client.recv(COMPLETIONS)
    return torch.tensor(list(reply))


def share_completions(step: int) -> torch.Tensor:
    leads = dist.get_rank() == 0
    completions = generate(step) if leads else torch.empty(COMPLETIONS, dtype=torch.int64)
    dist.broadcast(completions, src=0)
    return completions


def main() -> None:
    dist.init_process_group("gloo", timeout=timedelta(seconds=TIMEOUT_SECONDS))
    dist.barrier()
    for step in (1, 2):
        rewards = share_completions(step).float()
        dist.all_reduce(rewards)
        if dist.get_rank() == 0:
            print(f"train: step {step} done; collectives time out after {TIMEOUT_SECONDS} s")
    dist.destroy_process_group()


if __name__ == "__main__":
    ncclwatch.enable()
    main()
