"""Every scenario, and how a rank plays one."""

import os
from importlib import import_module

import torch.distributed as dist

from ncclwatch.demo.stage import SCENARIOS

CHAPTERS = (
    *("broadcast", "stragglers", "activities", "mismatches", "deadlocks"),
    *("crashes", "exits", "network", "slowness", "healthy"),
)
for chapter in CHAPTERS:
    import_module(f"ncclwatch.demo.{chapter}")

__all__ = ["SCENARIOS", "play"]


def play(name: str) -> None:
    os.environ.setdefault("DEMO_TIMEOUT", str(SCENARIOS[name].timeout))
    SCENARIOS[name].script(int(os.environ["RANK"]))
    dist.destroy_process_group()
