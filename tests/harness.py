"""Start real jobs, wait on what they do, and always reap them."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

import ncclwatch
from ncclwatch.trace.spool import Spool

REPOSITORY = Path(__file__).parents[1]
# On a busy machine, one import of torch can take a minute.
PATIENCE_SECONDS = 240
MOST_RESERVATIONS = 32
reservations = []


def until(condition, explain=lambda: ""):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting\n{explain()}"
        time.sleep(0.02)
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def reserved_port():
    """It stays bound, so that no job of another worker gets it too. A server may still take it."""
    reservations.append(holder := socket.socket())
    if len(reservations) > MOST_RESERVATIONS:
        reservations.pop(0).close()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def functions(stack):
    return [frame.function.rpartition(".")[2] for frame in stack]


def findings(verdict, part):
    return [finding for finding in verdict.evidence if finding.part == part]


def sidecars_under(folder):
    """The living sidecars whose spool lies under a test's own folder."""
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if "ncclwatch.sidecar" in (command := process.info["cmdline"] or [])
        and command[-1].startswith(f"{folder}/")
    ]


class RunningJob:
    def __init__(self, zygote, folder, program, args, ranks, env):
        self.folder, self.ranks = folder, range(ranks)
        self.output = Path(env["NCCLWATCH_DIR"])
        self.spool_dir = Path(env["NCCLWATCH_SPOOL_DIR"])
        folder.mkdir()
        (folder / "log").touch()
        request = {
            "folder": str(folder),
            "module": program.__module__,
            "function": program.__name__,
            "args": args,
            "ranks": ranks,
            "env": {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserved_port()), **env},
        }
        os.write(zygote.stdin.fileno(), f"{json.dumps(request)}\n".encode())
        self.pids = [int(self.wait_for_file(f"pid-{rank}")) for rank in self.ranks]

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def messages(self):
        """The first line of everything that ncclwatch printed."""
        return [line for line in self.log.splitlines() if line.startswith("ncclwatch:")]

    @property
    def spools(self):
        return Spool.on_this_node(self.spool_dir)

    def wait_for_file(self, name):
        until((self.folder / name).exists, lambda: self.log)
        return (self.folder / name).read_text()

    def wait_for_log(self, text, times=1):
        until(lambda: self.log.count(text) >= times, lambda: self.log)

    def release(self, name="release"):
        (self.folder / name).touch()

    def result(self, rank):
        return json.loads(self.wait_for_file(f"result-{rank}"))

    def exit_codes(self):
        return [int(self.wait_for_file(f"exit-{rank}")) for rank in self.ranks]

    def finish(self):
        assert self.exit_codes() == [0] * len(self.ranks), self.log
        return self

    def kill(self, number=signal.SIGKILL):
        living = [r for r in self.ranks if not (self.folder / f"exit-{r}").exists()]
        for rank in living:
            with suppress(ProcessLookupError):
                os.killpg(self.pids[rank], number)
        self.exit_codes()

    def end_as_a_launcher_would(self):
        """Wait for the ranks, and send SIGTERM to the rest once one has failed."""

        def codes():
            return [path.read_text() for path in self.folder.glob("exit-*[0-9]")]

        until(lambda: len(codes()) == len(self.ranks) or set(codes()) - {"0"}, lambda: self.log)
        self.kill(signal.SIGTERM)

    def analyze(self):
        return ncclwatch.analyze(self.output)

    def load(self):
        return ncclwatch.load(self.output)


def torchrun_command(ranks):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return [
        *command,
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]


def torchrun(module, ranks, *options, args=()):
    """Run to the end, and return everything that was printed."""
    with subprocess.Popen(
        [*torchrun_command(ranks), *options, "--module", module, *args],
        cwd=REPOSITORY,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as launcher:
        try:
            return launcher.communicate(timeout=3 * PATIENCE_SECONDS)[0]
        finally:
            launcher.terminate()
