"""The job's stderr and its output folder can both block, and the sidecar must not."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress


def in_background(task: Callable[[], object], patience: float) -> None:
    """Wait for the task for a while, and then let it run on."""
    thread = threading.Thread(target=task, daemon=True)
    thread.start()
    thread.join(patience)


def say(text: str) -> None:
    def write() -> None:
        with suppress(OSError):
            # In one write, so that the ranks' output cannot land inside it.
            os.write(2, f"\n{text}\n".encode(errors="replace"))

    in_background(write, patience=0.5)


def let_go_of_stderr() -> None:
    """mpirun and pipelines wait for as long as anyone holds it."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
