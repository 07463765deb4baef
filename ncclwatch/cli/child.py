"""Run a command so that neither it nor our own parent can tell that we stand in between."""

import ctypes
import os
import re
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

PASSED_ON = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1),
    *(signal.SIGUSR2, signal.SIGALRM, signal.SIGURG, signal.SIGXCPU, signal.SIGPWR),
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
}
PR_SET_PDEATHSIG = 1
# A scheduler signals a job's processes one after another.
ONE_STROKE_SECONDS = 0.05
IDLE = [sys.executable, "-I", "-S", "-c", "input()"]


def run_transparently(command: list[str], environment: dict[str, str]) -> int:
    """Return its exit code, which is negative for a signal."""
    awaited, prctl = PASSED_ON | {signal.SIGCHLD}, ctypes.CDLL(None).prctl
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def prepare() -> None:
        prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))  # the one that we cannot pass on
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    witness = Witness()
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare)
        while child.poll() is None:
            if (got := signal.sigtimedwait(awaited, 1.0)) is None:
                witness.forget()
            elif got.si_signo != signal.SIGCHLD:
                is_beside_us = os.getpgid(child.pid) == os.getpgrp()
                if not (witness.also_got(got.si_signo) and is_beside_us):
                    child.send_signal(got.si_signo)
        return child.returncode
    finally:
        witness.close()
        while signal.sigtimedwait(awaited, 0):  # those were meant for the command
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Witness:
    """A process beside the command, which keeps the signals that it gets pending.

    Ctrl-C and schedulers reach the command by themselves, and a second signal would cut its
    clean-up short.
    """

    def __init__(self) -> None:
        self.process = self._start()

    def also_got(self, number: int) -> bool:
        time.sleep(ONE_STROKE_SECONDS)
        got_it = bool(self._pending() >> (number - 1) & 1)
        self.forget()
        return got_it

    def forget(self) -> None:
        # Unless another signal of the same stroke is still ahead of us.
        if self._pending() and not signal.sigpending() & PASSED_ON:
            self.close()
            self.process = self._start()

    def _pending(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(r"ShdPnd:\s*(\w+)", status)[0], 16)

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()

    @staticmethod
    def _start() -> "subprocess.Popen[bytes]":
        quiet = subprocess.DEVNULL
        return subprocess.Popen(IDLE, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)


def end_like(code: int) -> int:
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the command's
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    return code if code >= 0 else 128 - code  # a container's first process outlives that
