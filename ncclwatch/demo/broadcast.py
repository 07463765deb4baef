"""The shape of a GRPO step: rank 0 asks a server for completions and broadcasts them."""

import socket

import torch
import torch.distributed as dist

from ncclwatch.demo.stage import join, scenario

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


@scenario("straggler", [0], ranks=7, timeout=20)
def broadcast(rank: int) -> None:
    """A server never answers rank 0, whose broadcast the others wait in."""
    join()
    for step in (1, 2):
        rewards = share_completions(step).float()
        dist.all_reduce(rewards)
