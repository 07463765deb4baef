"""What was seen of a rank as a process: its stacks, its exceptions, and how it ended."""

import signal
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from ncclwatch.model.frames import Stack

MAIN_THREAD, OWN_THREAD = "MainThread", "ncclwatch"
STOPPED_STATES = ("T", "t")
SIGNALS_FROM_OUTSIDE = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)


@dataclass(frozen=True)
class ThreadSample:
    ident: int
    name: str
    stack: Stack
    native_id: int | None = None
    holds_gil: bool = False
    cpu: float | None = None  # share of one core
    queued: float = 0.0  # share of the time that it waited for a core
    kernel_wait: str = ""  # the kernel function that it sleeps in
    locked_for_good: bool = False  # it waits for a lock or an event, with no time limit

    @property
    def mostly_runs(self) -> bool:
        """Or would, if a crowded machine or a CPU quota let it."""
        return (self.cpu or 0) + self.queued > 0.5


@dataclass(frozen=True)
class ChildSample:
    pid: int
    stack: Stack
    state: str = "S"


@dataclass(frozen=True)
class Sample:
    at: float
    threads: tuple[ThreadSample, ...]
    children: tuple[ChildSample, ...] = ()
    state: str = "S"  # the state letter of /proc/PID/stat
    cpu: float | None = None
    io_bytes_per_second: float | None = None
    wakeups_per_second: float = 0.0  # of the main thread
    frozen: bool = False  # it has not let other Python threads run for a while
    self_reported_at: float | None = None  # set when the rank, not py-spy, supplied the stacks
    problem: str | None = None  # why py-spy supplied none, with the remedy

    @property
    def main_stack(self) -> Stack:
        main = max(self.threads, key=lambda t: (t.name == MAIN_THREAD, len(t.stack)), default=None)
        return main.stack if main else ()


class Origin(IntEnum):
    """How an exception came to our notice."""

    HANDLED = 0  # a call was made from the `except` or `finally` block that it had reached
    THREAD = 1  # it ended a thread
    CALLBACK = 2  # `concurrent.futures` logged and dropped it
    TASK = 3  # it was put in a future, which the script may or may not have read
    FATAL = 4  # a log shows it, with nothing to say that it was caught
    LAUNCHER = 5  # a log shows it, in the launcher's own process


class Quote(NamedTuple):
    """A line of a log."""

    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Raised:
    """An exception that did not, or not yet, end the process."""

    origin: Origin
    at: float
    exception: str
    stack: Stack
    thread: str
    call_index: int  # of the first call made while handling it; 0 for none, or for teardown
    quote: Quote | None = None


@dataclass(frozen=True)
class Ending:
    """The script's own end, the process's end, or both."""

    script_ended_at: float | None = None
    exception: str | None = None
    stack: Stack = ()  # of the exception, or of the thread that got a fatal signal
    died_at: float | None = None
    exit_code: int | None = None  # negative for a signal; None when nobody saw it
    witnessed: bool = True  # if not, `died_at` is only when it was last seen alive

    @property
    def at(self) -> float:
        return self.script_ended_at or self.died_at or 0.0

    @property
    def clean(self) -> bool:
        if self.exit_code is not None:
            return self.exit_code == 0
        return self.script_ended_at is not None and self.exception is None

    @property
    def from_outside(self) -> bool:
        """Whether a user, launcher or scheduler may have ended it, rather than its own code."""
        if self.exception is not None:
            return self.exception.startswith("KeyboardInterrupt")
        if self.script_ended_at is not None:
            return False
        return self.exit_code is None or -self.exit_code in SIGNALS_FROM_OUTSIDE

    def describe(self) -> str:
        if self.exception is not None and not self.clean:
            line = self.exception.splitlines()[0]
            # A log also has the last words of C++, which begin with no type's name.
            return f"{'failed with' if ' ' in line.partition(':')[0] else 'raised'} {line}"
        if self.exit_code is None:
            return "finished its script" if self.clean else "died in mid-script"
        if self.exit_code >= 0:
            return f"exited with code {self.exit_code}"
        names = {member.value: member.name for member in signal.Signals}
        return f"was killed by {names.get(-self.exit_code, f'signal {-self.exit_code}')}"
