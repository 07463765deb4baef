"""Make this process one of another host. Sidecars import it too, so it needs no torch."""

import ctypes
import os
import socket
import sys
import time

CLONE_NEWUTS, CLONE_NEWNET = 0x04000000, 0x40000000


def skew():
    seconds, now, now_ns = int(os.environ["SKEW"]), time.time, time.time_ns
    time.time, time.time_ns = lambda: now() + seconds, lambda: now_ns() + seconds * 10**9


def move_to(space, node, world_size, clock_folder):
    libc, ranks_per_node = ctypes.CDLL(None), int(os.environ["WORLD_SIZE"])
    with open(f"/run/netns/{space}") as file:
        assert libc.setns(file.fileno(), CLONE_NEWNET) == libc.unshare(CLONE_NEWUTS) == 0
    socket.sethostname(f"node{node}")
    rank = node * ranks_per_node + int(os.environ["RANK"])
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
    skew()
    sys.path[1:1] = [clock_folder, os.path.dirname(os.path.dirname(os.path.dirname(__file__)))]
