"""Run a real faulty job on the CPU, and diagnose it."""

import argparse
import os
import re
import subprocess
import sys
import time

import ncclwatch
from ncclwatch.model.errors import EvidenceError
from ncclwatch.model.options import read_options

LAUNCHER_BLAME = re.compile(r"Root Cause.*?rank\s*: (\d+)", re.DOTALL)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scenario", nargs="?", default="broadcast", help="default: broadcast")
    parser.add_argument("--list", action="store_true", help="show the scenarios")


def run(arguments: argparse.Namespace) -> int:
    from ncclwatch.demo.catalog import SCENARIOS  # here, because it imports torch

    if arguments.list:
        for name, listed in SCENARIOS.items():
            print(f"{name:<21}{listed.kind:<10}{listed.story}")
        return 0
    if (scenario := SCENARIOS.get(arguments.scenario)) is None:
        problem = f"there is no scenario {arguments.scenario!r}; `ncclwatch demo --list` shows them"
        print(f"ncclwatch: {problem}", file=sys.stderr)
        return 2

    code, output = scenario.script.__code__, read_options()[0].dir
    timeout = os.environ.get("DEMO_TIMEOUT", scenario.timeout)
    print(f"{scenario.story}\nThe script is at {code.co_filename}:{code.co_firstlineno}")
    print(f"Starting {scenario.ranks} Gloo ranks, with a timeout of {timeout} s.")
    began = time.time()
    log, failed = _run_job(arguments.scenario, scenario.ranks)
    try:
        job = ncclwatch.load(output)
        ran = min(rank.started_at for rank in job.ranks.values()) >= began
    except EvidenceError:
        ran = False
    if not ran or job.path is None:
        print(log, "ncclwatch: the demo job did not start; its output is above", file=sys.stderr)
        return 2

    outcome = f"failed, with {log.count(chr(10))} lines of output" if failed else "ended normally"
    blame = "".join(f" torchrun's root cause is rank {n}." for n in LAUNCHER_BLAME.findall(log))
    print(f"\nThe job has {outcome}.{blame}")
    print("\n$ ncclwatch analyze")
    print(ncclwatch.analyze(job.path))
    return 0


def _run_job(name: str, ranks: int) -> tuple[str, bool]:
    """Show what ncclwatch prints as it comes. Return all the output, and whether the job failed."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    lines, in_verdict = [], False
    with subprocess.Popen(
        [*launcher, *rendezvous, "--module", "ncclwatch.demo", name],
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
                if in_verdict:
                    print("\n" * starts_verdict + line, end="")
            job.wait()
        finally:
            job.terminate()
    return "".join(lines), job.returncode != 0
