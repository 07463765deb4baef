"""Run a real job that hangs, on the CPU, and diagnose it."""

import argparse
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import ncclwatch
from ncclwatch.model.errors import EvidenceError
from ncclwatch.model.options import read_options

SCENARIOS = {"broadcast": (7, "rank 0 never reaches the broadcast that the others wait in")}
SCRIPTS = Path(__file__).parents[1] / "demo"
LAUNCHER_BLAME = re.compile(r"Root Cause.*?rank\s*: (\d+)", re.DOTALL)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scenario", nargs="?", default="broadcast", choices=SCENARIOS)


def run(arguments: argparse.Namespace) -> int:
    ranks, story = SCENARIOS[arguments.scenario]
    script, output = SCRIPTS / f"{arguments.scenario}.py", read_options()[0].dir
    print(f"Starting {ranks} Gloo ranks under torchrun: {story}.\nThe script is {script}")
    began = time.time()
    log = _run_job(script, ranks)
    try:
        job = ncclwatch.load(output)
        ran = min(rank.started_at for rank in job.ranks.values()) >= began
    except EvidenceError:
        ran = False
    if not ran or job.path is None:
        print(log, "ncclwatch: the demo job did not start; its output is above", file=sys.stderr)
        return 2

    blame = LAUNCHER_BLAME.search(log)
    print(f"\nThe job has failed, with {log.count(chr(10))} lines of output.", end=" ")
    print(f"torchrun's root cause is rank {blame[1]}." if blame else "")
    print("\n$ ncclwatch analyze")
    print(ncclwatch.analyze(job.path))
    return 0


def _run_job(script: Path, ranks: int) -> str:
    """Show what ncclwatch and the script print as it comes, and return all of the output."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    lines, in_verdict = [], False
    with subprocess.Popen(
        [*launcher, *rendezvous, str(script)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
    ) as job:
        try:
            for line in job.stdout or ():
                lines.append(line)
                starts_verdict = line.startswith("ncclwatch:")
                in_verdict = starts_verdict or (in_verdict and line[0] in " \n")
                if in_verdict or line.startswith("train:"):
                    print("\n" * starts_verdict + line, end="")
        finally:
            job.terminate()
    return "".join(lines)
