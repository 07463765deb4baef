"""`ncclwatch analyze` on dumps and traces of one hang, beside `torchfrtrace` on the same dumps."""

import os
import shutil

from benchmarks.evidence import CULPRIT, VERDICT, write_dumps, write_traces
from benchmarks.tools import TOOLS, cost_of

CALLS, FEW_CALLS = 2000, 20


def measure(scratch):
    theirs = {}
    for size in (128, 512):
        write_dumps(folder := scratch / "dumps", size, CALLS)
        peer = [TOOLS / "torchfrtrace", folder, "-p", "dump-"]
        theirs[size], ours = cost_of(peer, f"missing ranks: {{{CULPRIT}}}"), _analyze(folder)
        ratios = f"{theirs[size].seconds / ours.seconds:.0f}x faster"
        yield _name("Dumps", size, CALLS), str(ours), f"`torchfrtrace`: {theirs[size]}, so {ratios}"
    for size, calls in (
        (8, CALLS),
        (128, CALLS),
        (16_384, CALLS),
        (16_384, FEW_CALLS),
        (131_072, FEW_CALLS),
    ):
        write_traces(folder := scratch / "traces", size, calls)
        ours = _analyze(folder, runs=2 if size < 100_000 else 1)
        peer = f"`torchfrtrace` on 128 ranks' dumps: {theirs[128].seconds:.1f} s"
        yield _name("Traces", size, calls), str(ours), peer * (calls == CALLS and size > 8)


def _analyze(folder, runs=3):
    os.sync()  # or writing them back would be timed too
    cost = cost_of([TOOLS / "ncclwatch", "analyze", folder], VERDICT, runs)
    shutil.rmtree(folder)
    return cost


def _name(what, size, calls):
    return f"{what} of {size:,} ranks, {calls:,} calls each"
