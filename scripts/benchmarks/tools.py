"""Where the programs are, and what one run of a command costs."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

TOOLS = Path(sys.executable).parent
# The newer release is there once `scripts/test-torch 2.14.1` has run.
TORCHES = [
    sys.executable,
    *sorted(Path(__file__).parents[2].glob(".venv-torch-2.14*/bin/python"))[:1],
]


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # of its largest process

    def __str__(self):
        return f"{self.seconds:.{1 if self.seconds > 2 else 2}f} s, {self.megabytes:,.0f} MB"


def cost_of(command, expected, runs=1):
    return min(_cost_of(command, expected) for _ in range(runs))


def _cost_of(command, expected):
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=output)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        cost = Cost(time.perf_counter() - began, usage.ru_maxrss / 1000)
        output.seek(0)
        assert expected in (text := output.read()), text[-2000:]
    return cost


def in_turns(command, modes, rounds):
    """A process for each mode runs one round at a time, so that all see the same machine."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes, starts = {}, {}
    for mode in modes:
        processes[mode] = subprocess.Popen([*command, mode], **pipes)
        starts[mode] = json.loads(processes[mode].stdout.readline())

    def turn(process):
        print(file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    results = [{mode: turn(process) for mode, process in processes.items()} for _ in range(rounds)]
    for process in processes.values():
        process.communicate()
        assert process.returncode == 0
    return starts, results


def take_turns(start, one_round):
    print(json.dumps(start), flush=True)
    for _ in sys.stdin:
        print(json.dumps(one_round()), flush=True)
