"""What a rank was doing, told from its stack and counters. The first entry that fits wins."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ncclwatch.model.process import STOPPED_STATES, Sample, ThreadSample

BUSY_CPU = 0.1
NETWORK_LIBRARIES = {"socket", "ssl", "http", "requests", "urllib", "urllib3", "httpx", "grpc"}


class Activity(NamedTuple):
    fits: Callable[[Sample, ThreadSample], bool]
    doing: str  # follows "it is"
    advice: str  # may name {rank} and {place}
    live_advice: str = ""  # for while the process exists; may name {pid}
    waits_on_helpers: bool = False  # its threads or child processes may hold the answer

    @property
    def needs_no_stack(self) -> bool:
        return "{place}" not in self.advice


def _sleeps_in(thread: ThreadSample, kernel_functions: str) -> bool:
    return re.search(kernel_functions, thread.kernel_wait) is not None


def _called(thread: ThreadSample, libraries: set[str]) -> bool:
    """Whether one of them stands between the user's innermost frame and the end of the stack."""
    for frame in reversed(thread.stack):
        if frame.library is None or frame.library in libraries:
            return frame.library is not None
    return False


def _is_busy(sample: Sample, thread: ThreadSample) -> bool:
    cpu = sample.cpu if thread.cpu is None else thread.cpu
    return cpu is not None and cpu >= BUSY_CPU


ACTIVITIES = (
    Activity(
        lambda sample, _: sample.state in STOPPED_STATES,
        "stopped, by a signal or a debugger",
        "Find out what stopped {rank}.",
        "Detach the debugger, or resume it with `kill -CONT {pid}`.",
    ),
    Activity(
        lambda _, thread: any(
            frame.file.endswith("/dataloader.py") and frame.function.endswith("_get_data")
            for frame in thread.stack
        ),
        "waiting for a data loader worker",
        "Find out why no batch comes at {place}. With num_workers=0, the same code"
        " runs in the rank itself.",
        waits_on_helpers=True,
    ),
    Activity(
        lambda sample, _: sample.frozen,
        "in native code that holds the GIL",
        "Look at the native call at {place}.",
        "`py-spy dump --native --pid {pid}` shows its inside.",
        waits_on_helpers=True,
    ),
    Activity(
        _is_busy,
        "busy",
        "If the work at {place} is meant to take this long, raise the group's timeout or share"
        " the work out. If not, look for a loop that never ends.",
    ),
    Activity(
        lambda _, thread: (
            _called(thread, NETWORK_LIBRARIES)
            or _sleeps_in(thread, "sk_wait|unix_stream|inet_csk|skb_|tcp_|wait_woken")
        ),
        "blocked on a socket",
        "Find out why the other end of {place} does not answer, and give that call a timeout of"
        " its own. A longer group timeout will not help.",
    ),
    Activity(
        lambda sample, _: sample.state == "D",
        "waiting for a disk or a driver",
        "Check the file system or device behind {place}.",
    ),
    Activity(
        lambda _, thread: _sleeps_in(thread, "nanosleep"),
        "asleep",
        "Find out what the sleep at {place} waits for, and why only {rank} got there.",
    ),
    Activity(
        lambda _, thread: (
            _called(thread, {"threading", "queue", "concurrent", "multiprocessing", "subprocess"})
            or _sleeps_in(thread, "futex|do_wait")
        ),
        "waiting for a lock, a thread or a child process",
        "Find out what the call at {place} waits for.",
        waits_on_helpers=True,
    ),
    Activity(
        lambda sample, _: sample.cpu is not None,
        "blocked",
        "Find out what the call at {place} waits for.",
    ),
    Activity(lambda *_: True, "here", "Find out what keeps {rank} at {place}."),
)


def activity_of(sample: Sample, thread: ThreadSample) -> Activity:
    return next(activity for activity in ACTIVITIES if activity.fits(sample, thread))
