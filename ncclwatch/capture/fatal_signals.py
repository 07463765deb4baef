"""Have `faulthandler` append the faulting thread's stack to the ring, where nobody else uses it."""

import faulthandler
import os
import re
import weakref
from pathlib import Path

from ncclwatch.trace.fatal import SIGNALS


class RingEnd:
    """Only `faulthandler` holds it, so it lives until the script enables a file of its own."""

    def __init__(self, ring: Path) -> None:
        self.descriptor = os.open(ring, os.O_WRONLY | os.O_APPEND)
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def fileno(self) -> int:
        return self.descriptor


ours: "weakref.WeakSet[RingEnd]" = weakref.WeakSet()


def watch_fatal_signals(ring: Path) -> None:
    leave_fatal_signals()
    caught = re.findall(rb"SigCgt:\s*(\w+)", Path("/proc/self/status").read_bytes())[0]
    if not any(int(caught, 16) >> (number - 1) & 1 for number in SIGNALS.values()):
        ours.add(end := RingEnd(ring))
        # Walking the stacks of threads that are still running can itself crash.
        faulthandler.enable(end, all_threads=False)


def leave_fatal_signals() -> None:
    if ours:
        faulthandler.disable()
