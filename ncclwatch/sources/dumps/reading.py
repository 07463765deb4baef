"""Read many dumps. Unpickling is most of the work, so a large set is shared out among processes."""

import multiprocessing
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

from ncclwatch.model.errors import EvidenceError
from ncclwatch.model.job import Job
from ncclwatch.model.wording import ranks_named
from ncclwatch.sources.dumps.decoding import LARGEST_DUMP, decode, rank_of
from ncclwatch.sources.dumps.entries import Dump, Sites, read_dump
from ncclwatch.sources.dumps.job import job_of
from ncclwatch.sources.files import opened
from ncclwatch.sources.meter import Meter

DUMPS_PER_TASK, MOST_PROCESSES = 16, 8
PART = 1 << 22
Outcome = tuple[int, Dump] | EvidenceError


def job_of_dumps(paths: list[Path], problems: list[str], meter: Meter) -> Job | None:
    dumps: dict[int, Dump] = {}
    files: dict[int, Path] = {}
    for path, found in zip(paths, read_dumps(paths), strict=True):
        meter.add(meter.sizes.get(path, 0))
        if isinstance(found, EvidenceError):
            problems.append(f"{path} {found}")
            continue
        rank, dump = found
        # The same dump may stand both as a pickle and as JSON, which has no stacks.
        if rank in dumps and dumps[rank].times != dump.times:
            raise EvidenceError(f"{files[rank]} and {path} are different dumps of rank {rank}")
        if rank not in dumps or any(dump.stacks):
            dumps[rank], files[rank] = dump, path
    if not any(len(dump.entries) or dump.statuses for dump in dumps.values()):
        problems += [f"{path} holds no call; set TORCH_FR_BUFFER_SIZE" for path in files.values()]
        return None
    job = job_of(dumps)
    if job.missing_ranks:
        job.notices.append(f"There is no dump of {ranks_named(job.missing_ranks)}.")
    return job


def read_dumps(paths: list[Path]) -> Iterator[Outcome]:
    """For each path in turn, its rank and its dump, or what is wrong with it."""
    tasks = [paths[at : at + DUMPS_PER_TASK] for at in range(0, len(paths), DUMPS_PER_TASK)]
    processes = min(len(os.sched_getaffinity(0)), len(tasks) // 2, MOST_PROCESSES)
    # A fork is only safe in a process with one thread, which a notebook's kernel is not.
    may_fork = threading.active_count() == 1 and not multiprocessing.current_process().daemon
    if processes < 2 or not may_fork:
        for task in tasks:
            yield from _read(task)
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"))
    try:
        lists: dict[tuple[int, ...], tuple[int, ...]] = {}
        for outcomes in pool.map(_read, tasks):
            _share_members(outcomes, lists)
            yield from outcomes
    finally:
        pool.shutdown(cancel_futures=True)


def _read(paths: list[Path]) -> list[Outcome]:
    outcomes: list[Outcome] = []
    sites = Sites()
    for path in paths:
        try:
            with opened(path) as file:
                # Asking for the limit at once would allocate that much.
                data = b"".join(
                    islice(iter(partial(file.read, PART), b""), LARGEST_DUMP // PART + 1)
                )
            dump = read_dump(decode(data), sites)
            outcomes.append((rank_of(path), dump))
        except EvidenceError as error:
            outcomes.append(error)
    return outcomes


def _share_members(outcomes: list[Outcome], lists: dict[tuple[int, ...], tuple[int, ...]]) -> None:
    """Equal lists of ranks must be one object, as they are within one process."""
    tables = [outcome[1].members for outcome in outcomes if isinstance(outcome, tuple)]
    distinct = {id(ranks): ranks for table in tables for ranks in table.values()}
    shared = {key: lists.setdefault(ranks, ranks) for key, ranks in distinct.items()}
    for table in tables:
        table.update({name: shared[id(ranks)] for name, ranks in table.items()})
