"""The hang that every stack's script plants, in its rank 1."""

import os
import socket
from pathlib import Path

import torch.distributed as dist


def ask_reward_server():
    Path(os.environ["STUCK_FILE"]).touch()
    client, _server = socket.socketpair()
    client.recv(1)


def hang_in_rank_1(when=True):
    if when and dist.get_rank() == 1:
        ask_reward_server()
