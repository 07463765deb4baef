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
    hides_a_wait: bool = False  # it may be waiting for its peers, out of our sight
    is_lock: bool = False  # another thread of the rank may be what it waits for
    is_computing: bool = False  # or it spins, as CUDA does while it waits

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


def cpu_of(sample: Sample, thread: ThreadSample) -> float | None:
    return sample.cpu if thread.cpu is None else thread.cpu


def is_busy(sample: Sample, thread: ThreadSample) -> bool:
    return (cpu_of(sample, thread) or 0) >= BUSY_CPU or _is_starved(sample, thread)


def _is_starved(sample: Sample, thread: ThreadSample) -> bool:
    # A thread's wait for a core is counted only once it gets one.
    never_slept = (
        sample.state == "R" and thread.kernel_wait == "0" and not sample.wakeups_per_second
    )
    return (cpu_of(sample, thread) or 0) < BUSY_CPU and (thread.mostly_runs or never_slept)


def _inside(pattern: str) -> Callable[[Sample, ThreadSample], bool]:
    """Whether any frame, written as `file:function`, matches."""
    return lambda _, thread: any(re.search(pattern, f"{f.file}:{f.function}") for f in thread.stack)


ACTIVITIES = (
    Activity(
        lambda sample, _: sample.state in STOPPED_STATES,
        "stopped, by a signal or a debugger",
        "Find out what stopped {rank}.",
        "Detach the debugger, or resume it with `kill -CONT {pid}`.",
    ),
    Activity(
        _inside(r"/(pdb|bdb)\.py:|/(pydevd|debugpy|ipdb)/.*:.*wait_suspend"),
        "at a debugger's prompt",
        "Remove the breakpoint at {place}, or use torch.distributed.breakpoint().",
    ),
    Activity(
        _inside(
            r"/torch/serialization\.py:|/distributed/checkpoint/|/safetensors/"
            r"|[:.]_?(save|load)_(checkpoint|pretrained|state)$"
        ),
        "writing or reading a checkpoint",
        "Check the storage behind {place}. If it is merely slow, raise the group's timeout, or"
        " save with torch.distributed.checkpoint.async_save.",
    ),
    Activity(
        _inside(
            r"/torch/_dynamo/convert_frame\.py:|/_inductor/(compile_fx|codecache|async_compile)\.py:"
            r"|/triton/(compiler|runtime/autotuner)|/torch/utils/(cpp_extension|file_baton)\.py:"
        ),
        "compiling",
        "Warm the compiler's cache, or raise the group's timeout. If only {rank} compiles at"
        " {place}, TORCH_LOGS=recompiles says why; an extension may wait on a stale lock file.",
    ),
    Activity(
        _inside(
            r"/torch/cuda/graphs\.py:.*replay$|/_symmetric_memory/|/(pynccl|custom_all_reduce)\w*\.py:"
        ),
        "in a GPU call that ncclwatch does not record",
        "Find out whom the call at {place} waits for. Graph replays, symmetric memory and direct"
        " NCCL calls are not recorded.",
        hides_a_wait=True,
    ),
    Activity(
        _inside(r"/dataloader\.py:.*_get_data$"),
        "waiting for a data loader worker",
        "Find out why no batch comes at {place}. With num_workers=0, the same code"
        " runs in the rank itself.",
        waits_on_helpers=True,
    ),
    Activity(
        _inside(r"/torch/utils/data/"),
        "loading data",
        "Look at the dataset's code at {place}, and at the storage that it reads.",
    ),
    Activity(
        lambda sample, thread: sample.state == "D" and not is_busy(sample, thread),
        "in uninterruptible I/O, waiting for a disk or a driver",
        "Check the file system or device behind {place}.",
    ),
    Activity(
        _is_starved,
        "busy computing, but mostly waiting for a core",
        "Find out what crowds {rank}'s cores: other processes, too many threads, or a CPU quota."
        " Then see whether the work at {place} ends.",
        is_computing=True,
    ),
    Activity(
        lambda sample, _: sample.frozen,
        "in native code that holds the GIL",
        "Look at the native call at {place}.",
        "`py-spy dump --native --pid {pid}` shows its inside.",
        waits_on_helpers=True,
    ),
    Activity(
        is_busy,
        "busy computing",
        "If the work at {place} is meant to take this long, raise the group's timeout or share"
        " the work out. If not, look for a loop that never ends.",
        is_computing=True,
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
        lambda _, thread: _sleeps_in(thread, "nanosleep"),
        "asleep",
        "Find out what the sleep at {place} waits for, and why only {rank} got there.",
    ),
    Activity(
        lambda _, thread: (
            _called(thread, {"threading", "queue", "concurrent", "multiprocessing", "subprocess"})
            or _sleeps_in(thread, "futex|do_wait")
        ),
        "waiting for a lock, a queue, a thread or a child process",
        "Find out what the call at {place} waits for.",
        waits_on_helpers=True,
        is_lock=True,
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
