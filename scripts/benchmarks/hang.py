"""Real jobs: how soon a hang is reported, and what the sidecar of a healthy one costs."""

import os
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path
from statistics import median

import psutil

import ncclwatch
from benchmarks.tools import TOOLS
from ncclwatch.trace.spool import Spool

THRESHOLD, RANKS, WATCHED_SECONDS = 5, 8, 180


def measure(scratch):
    yield from _proven()
    yield from _live(scratch)
    yield from _healthy(scratch)


def _proven():
    for name in ("skipped-call", "crossed-groups", "hang-in-teardown"):
        command = [TOOLS / "ncclwatch", "demo", name]
        settings = {"DEMO_TIMEOUT": "600", "NCCLWATCH_ON_HANG": "abort"}
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | settings) as demo:
            next(line for line in demo.stdout if line.startswith(b"ncclwatch:"))
            told_at = time.time()
            demo.stdout.read()
        blocked_at = max(rank.calls[-1].issued_at for rank in ncclwatch.load().ranks.values())
        yield (
            f"From blocking to the live verdict, `{name}`",
            f"{told_at - blocked_at:.1f} s",
            "Mycroft's paper: 15 s",
        )


def _live(scratch):
    reader, writer = os.pipe()
    command = [sys.executable, "-m", __name__, scratch / "hang", "2"]
    ranks = [subprocess.Popen([*command, str(rank)], stderr=writer) for rank in (0, 1)]
    os.close(writer)
    with open(reader) as log:
        try:
            next(line for line in log if line.startswith("ncclwatch: rank 0"))
            late_by = time.time() - ncclwatch.load().ranks[1].calls[-1].issued_at - THRESHOLD
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        killed_at = time.time()
        log.read()  # until the sidecar, its last holder, is gone
    yield "From the stall threshold to the live verdict", f"{late_by:.2f} s", ""
    yield "From the ranks' death to the sidecar's exit", f"{time.time() - killed_at:.2f} s", ""


def _healthy(scratch):
    command = [sys.executable, "-m", __name__, scratch / "healthy", str(RANKS)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    ranks = [subprocess.Popen([*command, str(n)], **streams) for n in range(RANKS)]
    try:
        for rank in ranks:
            rank.stdout.readline()  # its ring is full
        (spool,) = (one for one in Spool.on_this_node(None) if str(scratch) in one.info.output)
        sidecar = psutil.Process(int(spool.get("sidecar")))
        before = sum(sidecar.cpu_times()[:4])
        sizes = [time.sleep(1) or sidecar.memory_info().rss / 1e6 for _ in range(WATCHED_SECONDS)]
        share = (sum(sidecar.cpu_times()[:4]) - before) / WATCHED_SECONDS
        status = Path(f"/proc/{sidecar.pid}/status").read_text()
        peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
        cost = f"{share:.2%} of a core, {median(sizes):.0f} MB, {peak:.0f} MB at its peak"
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    sidecar.wait()
    yield f"The sidecar of a healthy node of {RANKS} ranks", cost, ""


def _job(store, size, rank):
    import torch
    import torch.distributed as dist

    ncclwatch.enable(stall_seconds=THRESHOLD if size == 2 else None)
    dist.init_process_group("gloo", f"file://{store}", timedelta(minutes=10), size, rank)
    if size == 2:
        dist.barrier() if rank else time.sleep(600)
    own = dist.new_subgroups(1)[0]
    for _ in range(20_000):
        dist.barrier(own)
    print(flush=True)
    while True:
        dist.all_reduce(torch.ones(4))
        time.sleep(0.1)


if __name__ == "__main__":
    _job(Path(sys.argv[1]), *map(int, sys.argv[2:]))
