import json
import os
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import ncclwatch
from ncclwatch.capture import state

STALL_SECONDS = 1.5
TORCH = tuple(map(int, torch.__version__.split(".")[:2]))
HAS_REDUCE_OPS = TORCH > (2, 8)


def init(timeout=300, backend="gloo"):
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
    return dist.get_rank()


def start(timeout=300, **options):
    ncclwatch.enable(**options)
    return init(timeout)


def start_watching(timeout=300, **options):
    """With a short threshold, and past the uneven start of the ranks."""
    ncclwatch.enable(stall_seconds=STALL_SECONDS, **options)
    Path(f"enabled-{my_rank()}").touch()
    for peer in range(int(os.environ["WORLD_SIZE"])):
        hold_until(f"enabled-{peer}")
    rank = init(timeout)
    dist.barrier()
    return rank


def wait_for_sidecar():
    """Before a timeout so short that a starved one would miss it."""
    while not state.session.spool.get("saved-as"):
        time.sleep(0.02)


def my_rank():
    return int(os.environ["RANK"])


def ones(count=4):
    return torch.ones(count)


def report(value):
    draft = Path(f"draft-{my_rank()}")
    draft.write_text(json.dumps(value))
    draft.rename(f"result-{my_rank()}")


def hold_until(name="release"):
    while not os.path.exists(name):
        time.sleep(0.02)


def backend_count(group=None):
    group = group or dist.group.WORLD
    return group._get_backend(torch.device("cpu"))._get_sequence_number_for_group()


def let_gloo_settle():
    """In old releases, with or without ncclwatch, Gloo's threads race with an early teardown."""
    time.sleep(0.3 * (TORCH < (2, 8)))
