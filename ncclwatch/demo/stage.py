"""What every scenario shares: its entry in the list, and the start of a job."""

import os
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import ncclwatch
from ncclwatch.model.verdict import Kind

Script = Callable[[int], None]


class Scenario(NamedTuple):
    script: Script  # takes the rank
    kind: Kind
    culprits: list[int]
    ranks: int
    timeout: float

    @property
    def story(self) -> str:
        return self.script.__doc__ or ""


SCENARIOS: dict[str, Scenario] = {}


def scenario(
    kind: Kind, culprits: Sequence[int] = (), ranks: int = 4, timeout: float = 12
) -> Callable[[Script], Script]:
    """List a script with its right answer, which only the tests and `--list` read."""

    def add(script: Script) -> Script:
        name = script.__name__.replace("_", "-")
        SCENARIOS[name] = Scenario(script, kind, list(culprits), ranks, timeout)
        return script

    return add


def timeout() -> timedelta:
    return timedelta(seconds=float(os.environ["DEMO_TIMEOUT"]))


def join() -> None:
    ncclwatch.enable()
    dist.init_process_group("gloo", timeout=timeout())
    dist.barrier()


def own_group(*partition: Sequence[int]) -> Any:
    """Make a group of each list of ranks, and return the one that holds this rank."""
    return dist.new_subgroups_by_enumeration(list(map(list, partition)), timeout=timeout())[0]


def average_gradients(group: Any = None) -> None:
    dist.all_reduce(torch.ones(1024), group=group)


def wait_for_ever() -> None:
    threading.Event().wait()
