import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

PARTS = ("recording", "training", "hang", "analysis", "logs", "views")

if unknown := set(sys.argv[1:]) - set(PARTS):
    sys.exit(f"there is no part {unknown.pop()}; there are {', '.join(PARTS)}")
os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", MPLBACKEND="agg")
print("| What | ncclwatch | Peer |\n|---|---|---|")
for part in sys.argv[1:] or PARTS:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.environ["NCCLWATCH_DIR"] = f"{scratch}/traces"
        for row in import_module(f"benchmarks.{part}").measure(Path(scratch)):
            print(f"| {' | '.join(row)} |", flush=True)
