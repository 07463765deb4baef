"""What a job pays: CPU for each collective, and the time to start."""

import os
import sys
import time
from statistics import median

from benchmarks.tools import TORCHES, in_turns, take_turns

CALLS, WARM_UP, ROUNDS, DEPTH = 500, 40, 200, 60
MODES = ("bare", "recorder", "ncclwatch")


def measure(_scratch):
    for python in TORCHES:
        starts, rounds = in_turns([python, "-m", __name__], MODES, WARM_UP + ROUNDS)
        ours, theirs = (
            median(one[mode] - one["bare"] for one in rounds[WARM_UP:])
            for mode in ("ncclwatch", "recorder")
        )
        peer = f"Flight Recorder: {theirs * 1e6:.1f} µs, so {ours / theirs:.1f}x"
        yield (
            f"CPU added to a collective, torch {starts['bare']['torch']}",
            f"{ours * 1e6:.1f} µs",
            peer,
        )
    names = {"import": "`import ncclwatch`", "enable": "`enable()` in a rank, with torch imported"}
    for figure, name in names.items():
        yield name, f"{starts['ncclwatch'][figure] * 1e3:.0f} ms", ""


def _job(mode):
    os.environ.update(
        RANK="0", WORLD_SIZE="2", TORCH_FR_BUFFER_SIZE=str(2000 * (mode == "recorder"))
    )
    began = time.perf_counter()
    import ncclwatch

    figures = {"import": time.perf_counter() - began}
    import torch
    import torch.distributed as dist

    began = time.perf_counter()
    if mode == "ncclwatch":
        ncclwatch.enable()
    figures |= {"enable": time.perf_counter() - began, "torch": torch.__version__.partition("+")[0]}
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

    take_turns(figures, lambda: seconds_per_call(DEPTH))
    if mode == "ncclwatch":
        assert ncclwatch.load().ranks[0].calls_issued == (WARM_UP + ROUNDS) * CALLS
    dist.destroy_process_group()


if __name__ == "__main__":
    _job(sys.argv[1])
