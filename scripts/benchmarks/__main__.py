import multiprocessing
import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

PARTS = ("recording", "training", "hang", "analysis", "logs", "views")


def run(part):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.environ["NCCLWATCH_DIR"] = f"{scratch}/traces"
        for row in import_module(f"benchmarks.{part}").measure(Path(scratch)):
            print(f"| {' | '.join(row)} |", flush=True)


if unknown := set(sys.argv[1:]) - set(PARTS):
    sys.exit(f"there is no part {unknown.pop()}; there are {', '.join(PARTS)}")
os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", MPLBACKEND="agg")
print("| What | ncclwatch | Peer |\n|---|---|---|", flush=True)
for name in sys.argv[1:] or PARTS:
    # In a process of its own, since a child's peak memory starts at that of its parent.
    (process := multiprocessing.get_context("fork").Process(target=run, args=(name,))).start()
    process.join()
    if process.exitcode:
        sys.exit(1)
