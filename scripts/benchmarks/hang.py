"""Real hangs: how soon they are reported, and how fast copies of the evidence are analyzed."""

import os
import pickle
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import ncclwatch
from ncclwatch.trace.notes import Note, decode, encode
from ncclwatch.trace.snapshot import Snapshot

CALLS, DEPTH, THRESHOLD = 2000, 40, 5
LARGEST_WORLD_FOR_PEER = 128
TOOLS = Path(sys.executable).parent


def measure(scratch):
    yield from _proven()
    yield from _live(scratch)
    run = ncclwatch.load().path
    for size in (8, 128, 4096):
        traces, dumps = scratch / f"traces-{size}", scratch / f"dumps-{size}"
        _copy_traces(run, traces, size)
        ours, peer = seconds([TOOLS / "ncclwatch", "analyze", traces], "rank 0 held up"), ""
        if size <= LARGEST_WORLD_FOR_PEER:
            _copy_dumps(scratch, dumps, size)
            theirs = seconds([TOOLS / "torchfrtrace", dumps, "-p", "dump-"], "missing ranks: {0}")
            peer = f"`torchfrtrace`: {theirs:.1f} s, so {theirs / ours:.0f}x faster"
        yield f"`analyze`, {size:,} ranks of {CALLS:,} calls", f"{ours:.2f} s", peer
        if peer:
            ours = seconds([TOOLS / "ncclwatch", "analyze", dumps], "rank 0 held up")
            peer = f"`torchfrtrace`: {theirs:.1f} s, so {theirs / ours:.1f}x faster"
            yield f"`analyze`, the same {size:,} ranks as dumps", f"{ours:.2f} s", peer


def _proven():
    for name in ("skipped-call", "crossed-groups", "hang-in-teardown"):
        command = [TOOLS / "ncclwatch", "demo", name]
        settings = {"DEMO_TIMEOUT": "600", "NCCLWATCH_ON_HANG": "abort"}
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | settings) as demo:
            next(line for line in demo.stdout if line.startswith(b"ncclwatch:"))
            told_at = time.time()
            demo.stdout.read()
        blocked_at = max(rank.calls[-1].issued_at for rank in ncclwatch.load().ranks.values())
        yield f"From blocking to the live verdict, `{name}`", f"{told_at - blocked_at:.1f} s", ""


def _live(scratch):
    reader, writer = os.pipe()
    command = [sys.executable, "-m", __name__, scratch]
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


def seconds(command, expected):
    began = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    assert expected in done.stdout + done.stderr, done.stdout + done.stderr
    return time.perf_counter() - began


def _copy_traces(run, folder, size):
    folder.mkdir()
    originals = [Snapshot.read(path) for path in sorted(run.iterdir())]
    for rank in range(size):
        snapshot = originals[min(rank, 1)]
        changes = {
            Note.PROCESS: {"rank": rank, "world_size": size},
            Note.GROUP: {"members": [[0, size, 1]]},
        }
        for key in [key for key in snapshot.notes if key[0] in changes]:
            snapshot.notes[key] = encode(decode(snapshot.notes[key]) | changes[key[0]])
        (folder / f"rank{rank}.trace").write_bytes(snapshot.pack())


def _copy_dumps(scratch, folder, size):
    folder.mkdir()
    originals = [pickle.loads((scratch / f"dump-{rank}").read_bytes()) for rank in (0, 1)]
    # Gloo leaves this table empty, and torchfrtrace cannot do without it.
    groups = {"0": {"name": "0", "desc": "default_pg", "ranks": str(list(range(size)))}}
    for rank in range(size):
        dump = originals[min(rank, 1)] | {"pg_config": groups}
        (folder / f"dump-{rank}").write_bytes(pickle.dumps(dump))


def _job(scratch, rank):
    os.environ["TORCH_FR_BUFFER_SIZE"] = str(CALLS)
    import torch
    import torch.distributed as dist

    ncclwatch.enable(stall_seconds=THRESHOLD)
    store, timeout = f"file://{scratch}/store", timedelta(minutes=10)
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)

    def reduce(depth):
        return reduce(depth - 1) if depth else dist.all_reduce(torch.ones(4), async_op=True)

    for _ in range(CALLS - 1):
        reduce(DEPTH).wait()
    work = reduce(DEPTH) if rank else None
    (scratch / f"dump-{rank}").write_bytes(torch._C._distributed_c10d._dump_fr_trace())
    work.wait() if work else time.sleep(600)


if __name__ == "__main__":
    _job(Path(sys.argv[1]), int(sys.argv[2]))
