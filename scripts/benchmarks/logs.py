"""A log of training output and NCCL INFO lines that ends in a hang, beside grep."""

from pathlib import Path

from benchmarks.tools import TOOLS, cost_of

HANG = Path(__file__).parents[2] / "tests/logs/silent-rank0-hard-wrapped.log"
OUTPUT = (
    "{'loss': 1.4107, 'grad_norm': 0.71, 'learning_rate': 1.9e-05, 'epoch': 0.67}\n"
    "node3:6121:6189 [1] NCCL INFO AllReduce: opCount 4f2 sendbuff 0x7f31c0 recvbuff 0x7f31c0"
    " count 262144 datatype 9 op 0 root 0 comm 0x51e0aa70 [nranks=5] stream 0x50e0aa70\n"
)
NOISE = "[rank1]: WARNING: retrying after a ConnectionError\n"
MESSAGES = "Watchdog caught|Traceback|Error:|exitcode|NCCL WARN|last enqueued"


def measure(scratch):
    log = scratch / "job.log"
    for megabytes, noise, what in (
        (1000, "", "1 GB of log"),
        (100, NOISE, "100 MB with an error every 100 kB"),
    ):
        with log.open("w") as file:
            block = OUTPUT * (10**5 // len(OUTPUT)) + noise
            file.writelines([block] * (megabytes * 10**6 // len(block)))
            file.write(HANG.read_text())
        ours = cost_of([TOOLS / "ncclwatch", "analyze", log], "rank 0 held up", runs=3)
        theirs = cost_of(["grep", "-cE", MESSAGES, log], "", runs=3).seconds
        peer = f"`grep -cE`: {theirs:.2f} s, so {ours.seconds / theirs:.1f}x slower"
        yield f"`analyze`, {what}", str(ours), peer
