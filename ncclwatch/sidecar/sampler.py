"""Sample ranks: their stacks, their children's, and whether they use any CPU."""

import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from concurrent.futures import TimeoutError as NotDoneError
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ncclwatch.model.job import NS
from ncclwatch.model.process import MAIN_THREAD, OWN_THREAD
from ncclwatch.sidecar.py_spy import NoStacksError, dump_threads
from ncclwatch.sidecar.watched_rank import WatchedRank
from ncclwatch.trace.notes import Note
from ncclwatch.trace.procfs import process_stat
from ncclwatch.trace.snapshot import Snapshot

DEADLINE_SECONDS = 1.5
CPU_WINDOW_SECONDS = 0.3
FROZEN_AFTER_SECONDS = 0.9
PARALLEL_DUMPS = 8
MOST_CHILDREN = 64
Dump = Future[list[dict[str, Any]]]


class Counters(NamedTuple):
    at: float
    cpu: float
    thread_cpu: dict[int, float]
    io_bytes: int | None

    @classmethod
    def read(cls, pid: int) -> "Counters":
        process = psutil.Process(pid)
        threads, io_bytes = {}, None
        with suppress(psutil.AccessDenied, AttributeError):  # not every kernel counts I/O
            threads = {t.id: t.user_time + t.system_time for t in process.threads()}
            io_bytes = process.io_counters().read_chars + process.io_counters().write_chars
        return cls(time.monotonic(), sum(process.cpu_times()[:2]), threads, io_bytes)


def sample_ranks(
    suspects: list[WatchedRank], others: list[WatchedRank], py_spy: str | None
) -> None:
    """The suspects and their children go first, so that the deadline can only cost the rest."""
    began = time.monotonic()
    before: dict[WatchedRank, Counters] = {}
    dumps: dict[int, Dump] = {}
    children: dict[WatchedRank, list[int]] = {}
    pool = ThreadPoolExecutor(PARALLEL_DUMPS)
    for ranks in (suspects, others):
        for rank in ranks:
            with suppress(psutil.Error):
                family = psutil.Process(rank.ring.pid).children(recursive=True)
                children[rank] = [child.pid for child in family[:MOST_CHILDREN]]
                before[rank] = Counters.read(rank.ring.pid)
        offspring = (pid for rank in ranks for pid in children.get(rank, ()))
        for pid in [*(rank.ring.pid for rank in ranks), *offspring]:
            if pid not in dumps:
                dumps[pid] = pool.submit(dump_threads, py_spy, pid, began + DEADLINE_SECONDS)
    time.sleep(CPU_WINDOW_SECONDS)
    wait(dumps.values(), timeout=began + DEADLINE_SECONDS + 0.1 - time.monotonic())
    pool.shutdown(wait=False)

    rank_pids = {rank.ring.pid for rank in before}
    for rank, counters in before.items():
        with suppress(psutil.Error, FileNotFoundError):  # it ended meanwhile
            sample = _sample(rank, counters, dumps[rank.ring.pid])
            own_children = (pid for pid in children[rank] if pid not in rank_pids)
            sample["children"] = [c for pid in own_children if (c := _child(pid, dumps[pid]))]
            rank.add_sample(sample)


def _sample(rank: WatchedRank, before: Counters, dump: Dump) -> dict[str, Any]:
    pid, now = rank.ring.pid, time.time()
    after, process = Counters.read(pid), rank.ring.process()
    seconds = after.at - before.at
    sample: dict[str, Any] = {
        "at": now,
        "state": process.state if process else "X",
        "cpu": (after.cpu - before.cpu) / seconds,
        "frozen": now - rank.ring.pulse().heartbeat_ns / NS > FROZEN_AFTER_SECONDS,
    }
    if before.io_bytes is not None and after.io_bytes is not None:
        sample["io_bytes_per_second"] = (after.io_bytes - before.io_bytes) / seconds
    own = _own_report(rank)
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
        if native_id in before.thread_cpu and native_id in after.thread_cpu:
            thread["cpu"] = (after.thread_cpu[native_id] - before.thread_cpu[native_id]) / seconds
        with suppress(OSError):
            task = Path(f"/proc/{pid}/task/{native_id}")
            thread["kernel_wait"] = (task / "wchan").read_text()
            # After the system call's number come its arguments; a futex's fourth is its timeout.
            no_timeout = (task / "syscall").read_text().split()[4:5] == ["0x0"]
            thread["locked_for_good"] = "futex" in thread["kernel_wait"] and no_timeout
    return sample


def _own_report(rank: WatchedRank) -> dict[str, Any]:
    snapshot = Snapshot.take(rank.ring)
    report = snapshot.note(Note.OWN_STACKS)
    if report is None or report["at"] < snapshot.pulse.active_ns / NS:
        return {"threads": []}
    return {"threads": report["threads"], "self_reported_at": report["at"]}


def _child(pid: int, dump: Dump) -> dict[str, Any] | None:
    process = process_stat(pid)
    if process is None or not dump.done() or dump.exception() or not dump.result():
        return None  # most often, it is not a Python process
    main = max(dump.result(), key=lambda t: (t["native_id"] == pid, t["name"] == MAIN_THREAD))
    return {"pid": pid, "state": process.state, "stack": main["stack"]}
