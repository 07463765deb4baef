import os
import tempfile
from pathlib import Path

from benchmarks import hang, logs, recording

with tempfile.TemporaryDirectory() as scratch:
    os.environ.update(NCCLWATCH_DIR=f"{scratch}/traces", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(OMP_NUM_THREADS="1")
    print("| What | ncclwatch | Peer |\n|---|---|---|")
    for measure in (recording.measure, hang.measure, logs.measure):
        for row in measure(Path(scratch)):
            print(f"| {' | '.join(row)} |", flush=True)
