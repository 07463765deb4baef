"""What a job pays: CPU for each collective, and the time to start."""

import json
import os
import subprocess
import sys
import time

CALLS, ROUNDS, DEPTH = 5000, 5, 60
MODES = {"bare": "0", "recorder": "2000", "ncclwatch": "0"}  # with Flight Recorder's buffer size


def measure(_scratch):
    runs = [{mode: _run(mode) for mode in MODES} for _ in range(3)]

    def best(mode, figure):
        return min(run[mode][figure] for run in runs)

    ours, theirs = (best(mode, "call") - best("bare", "call") for mode in ("ncclwatch", "recorder"))
    peer = f"Flight Recorder: {theirs * 1e6:.1f} µs, so {ours / theirs:.0f}x slower"
    yield "CPU added to a collective", f"{ours * 1e6:.0f} µs", peer
    yield "`import ncclwatch`", f"{best('ncclwatch', 'import') * 1e3:.0f} ms", ""
    yield "`enable()`, with torch imported", f"{best('ncclwatch', 'enable') * 1e3:.0f} ms", ""


def _run(mode):
    environment = os.environ | {"TORCH_FR_BUFFER_SIZE": MODES[mode]}
    command = [sys.executable, "-m", __name__, mode]
    return json.loads(subprocess.check_output(command, env=environment))


def _job(mode):
    began = time.perf_counter()
    import ncclwatch

    figures = {"import": time.perf_counter() - began}
    import torch
    import torch.distributed as dist

    began = time.perf_counter()
    if mode == "ncclwatch":
        ncclwatch.enable()
    figures["enable"] = time.perf_counter() - began
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    # Made after the pinning, so that its threads share the one core.
    group, tensor = dist.new_group(), torch.ones(4)

    def seconds_per_call(depth):
        if depth:
            return seconds_per_call(depth - 1)
        began = time.process_time()
        for _ in range(CALLS):
            dist.all_reduce(tensor, group=group)
        return (time.process_time() - began) / CALLS

    figures["call"] = min(seconds_per_call(DEPTH) for _ in range(ROUNDS))
    dist.destroy_process_group()
    print(json.dumps(figures))


if __name__ == "__main__":
    _job(sys.argv[1])
