"""The watched jobs that run on this node, and asking their sidecars for stacks."""

import time
from contextlib import suppress
from pathlib import Path

from ncclwatch.model.options import Options
from ncclwatch.trace.spool import SAMPLE_REQUEST, Spool

SAMPLING_PATIENCE = 5.0


def running_spools(options: Options) -> dict[Path, Spool]:
    """By their run folders, the newest first."""
    found = {}
    for spool in Spool.on_this_node(options.spool_dir):
        with suppress(FileNotFoundError):  # it has just ended
            if any(ring.process_alive() for ring in spool.rings()):
                found[spool.run_folder.resolve()] = spool
    return found


def sample_stacks(spool: Spool) -> None:
    """The sidecar does it, since under Yama nobody else may read the ranks."""
    with suppress(OSError):
        spool.set(SAMPLE_REQUEST, "")
        deadline = time.monotonic() + SAMPLING_PATIENCE
        while spool.get(SAMPLE_REQUEST) is not None and spool.is_watched():
            if time.monotonic() > deadline:
                return
            time.sleep(0.02)
