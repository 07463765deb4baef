"""Sample processes: their stacks, their children's, and whether they use any CPU."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from concurrent.futures import TimeoutError as NotDoneError
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ncclwatch.model.process import MAIN_THREAD, OWN_THREAD
from ncclwatch.sidecar.py_spy import NoStacksError, dump_threads
from ncclwatch.trace.procfs import process_stat, seconds_queued

CPU_WINDOW_SECONDS = 0.3
PARALLEL_DUMPS = 8
MOST_CHILDREN = 64
Dump = Future[list[dict[str, Any]]]


class Counters(NamedTuple):
    at: float
    cpu: float
    threads: dict[int, tuple[float, float]]  # seconds on a core, and waiting for one
    io_bytes: int | None
    wakeups: int  # of the main thread

    @classmethod
    def read(cls, pid: int) -> "Counters":
        process = psutil.Process(pid)
        threads, io_bytes = {}, None
        with suppress(psutil.AccessDenied, AttributeError):  # not every kernel counts I/O
            threads = {
                t.id: (t.user_time + t.system_time, seconds_queued(pid, t.id))
                for t in process.threads()
            }
            io_bytes = process.io_counters().read_chars + process.io_counters().write_chars
        cpu, wakeups = sum(process.cpu_times()[:2]), process.num_ctx_switches().voluntary
        return cls(time.monotonic(), cpu, threads, io_bytes, wakeups)


def sample_processes(
    waves: list[list[int]],
    py_spy: str | None,
    patience: float,
    own_report: Callable[[int], dict[str, Any]] = lambda _: {"threads": []},
) -> dict[int, dict[str, Any]]:
    """Earlier waves and their children go first, so that the deadline can only cost the rest."""
    deadline = time.monotonic() + patience
    before: dict[int, Counters] = {}
    dumps: dict[int, Dump] = {}
    children: dict[int, list[int]] = {}
    pool = ThreadPoolExecutor(PARALLEL_DUMPS)
    for wave in waves:
        for pid in wave:
            with suppress(psutil.Error):
                family = psutil.Process(pid).children(recursive=True)
                children[pid] = [child.pid for child in family[:MOST_CHILDREN]]
                before[pid] = Counters.read(pid)
        for pid in [*wave, *(child for parent in wave for child in children.get(parent, ()))]:
            if pid not in dumps:
                dumps[pid] = pool.submit(dump_threads, py_spy, pid, deadline)
    time.sleep(CPU_WINDOW_SECONDS)
    wait(dumps.values(), timeout=deadline + 0.1 - time.monotonic())
    pool.shutdown(wait=False)

    samples = {}
    for pid, counters in before.items():
        with suppress(psutil.Error, FileNotFoundError):  # it ended meanwhile
            sample = _sample(pid, counters, dumps[pid], own_report(pid))
            helpers = (child for child in children[pid] if child not in before)
            samples[pid] = sample | {"children": [c for n in helpers if (c := _child(n, dumps[n]))]}
    return samples


def _sample(pid: int, before: Counters, dump: Dump, own: dict[str, Any]) -> dict[str, Any]:
    after, process = Counters.read(pid), process_stat(pid)
    seconds = after.at - before.at
    sample: dict[str, Any] = {
        "at": time.time(),
        "state": process.state if process else "X",
        "cpu": (after.cpu - before.cpu) / seconds,
        "wakeups_per_second": (after.wakeups - before.wakeups) / seconds,
        "frozen": own.pop("frozen", False),
    }
    if before.io_bytes is not None and after.io_bytes is not None:
        sample["io_bytes_per_second"] = (after.io_bytes - before.io_bytes) / seconds
    try:
        sample["threads"] = dump.result(timeout=0)
    except (NoStacksError, NotDoneError) as error:
        sample["problem"] = str(error) or "py-spy did not answer in time."
        sample |= own
    # Before Python 3.11, py-spy cannot tell a thread's id without pausing the process.
    native_ids = {thread["ident"]: thread["native_id"] for thread in own["threads"]}
    sample["threads"] = [thread for thread in sample["threads"] if thread["name"] != OWN_THREAD]
    for thread in sample["threads"]:
        native_id = thread["native_id"] = thread["native_id"] or native_ids.get(thread["ident"])
        native_id = native_id or (pid if thread["name"] == MAIN_THREAD else None)
        if native_id in before.threads and native_id in after.threads:
            pairs = zip(before.threads[native_id], after.threads[native_id], strict=True)
            thread["cpu"], thread["queued"] = ((end - start) / seconds for start, end in pairs)
        with suppress(OSError):
            task = Path(f"/proc/{pid}/task/{native_id}")
            thread["kernel_wait"] = (task / "wchan").read_text()
            # After the system call's number come its arguments; a futex's fourth is its timeout.
            no_timeout = (task / "syscall").read_text().split()[4:5] == ["0x0"]
            thread["locked_for_good"] = "futex" in thread["kernel_wait"] and no_timeout
    return sample


def _child(pid: int, dump: Dump) -> dict[str, Any] | None:
    process = process_stat(pid)
    if process is None or not dump.done() or dump.exception() or not dump.result():
        return None  # most often, it is not a Python process
    main = max(dump.result(), key=lambda t: (t["native_id"] == pid, t["name"] == MAIN_THREAD))
    return {"pid": pid, "state": process.state, "stack": main["stack"]}
