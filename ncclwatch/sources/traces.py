"""Build a `Job` from ncclwatch's own traces, stored or live."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ncclwatch.model.errors import DamagedTraceError, EvidenceError, NotATraceError
from ncclwatch.model.job import Job, PastStall, Rank
from ncclwatch.model.thresholds import LIVE_SECONDS
from ncclwatch.model.wording import ranks_named
from ncclwatch.sources.attached import latest_look
from ncclwatch.sources.meter import Meter
from ncclwatch.sources.runs import Run
from ncclwatch.sources.stacks import with_waits
from ncclwatch.trace.decoder import Decoder, past_stalls
from ncclwatch.trace.snapshot import Snapshot
from ncclwatch.trace.spool import Spool

Named = tuple[Path, Snapshot]


def jobs_of_runs(runs: list[Run], problems: list[str], meter: Meter) -> Iterator[Job]:
    """One of what the ranks recorded, and one of what `attach` saw of them."""
    by_kind: dict[bool, list[Run]] = {False: [], True: []}
    for run in runs:
        by_kind[run.is_attached()].append(run)
    for attached, chosen in by_kind.items():
        snapshots = (named for run in chosen for named in _snapshots(run, problems, meter))
        notices: list[str] = []
        job = build_job(latest_look(snapshots, notices) if attached else snapshots, problems)
        if job is not None:
            job.notices = notices + _gaps(job)
            yield with_waits(job) if attached else job
        elif chosen and not problems:
            problems.append(f"{chosen[0].path} holds no trace of a rank")


def live_snapshots(spool: Spool) -> Iterator[Named]:
    for ring in spool.rings():
        with suppress(FileNotFoundError):  # moved to its run, or saved and removed
            yield ring.path, Snapshot.take(ring)


def build_job(snapshots: Iterable[Named], problems: list[str]) -> Job | None:
    """Where a rank has several traces, the best stands. Unusable ones go into `problems`."""
    decoder = Decoder()
    best: dict[int, tuple[tuple[object, ...], Rank]] = {}
    stalls: dict[str, tuple[int, list[PastStall]]] = {}  # by host
    runs: dict[str, Path] = {}
    for path, snapshot in snapshots:
        try:
            rank = decoder.rank(snapshot)
            histories = past_stalls(snapshot), stalls.get(rank.host, (0, []))
            stalls[rank.host] = max(histories, key=lambda history: history[0])
        except DamagedTraceError as error:
            problems.append(f"{path} {error}")
            continue
        if run := decoder.run:
            runs[run] = path
        if len(runs) > 1:
            first, second = runs.values()
            raise EvidenceError(f"{first} and {second} are from different runs; give one of them")
        # A launcher that merely has RANK set loses to the process that joined as that rank.
        merit = (bool(rank.setup_calls or rank.memberships), rank.started_at, rank.observed_at)
        if rank.rank >= 0 and (rank.rank not in best or merit > best[rank.rank][0]):
            best[rank.rank] = merit, rank
    if not best:
        return None
    ranks = {number: best[number][1] for number in sorted(best)}
    return Job(
        world_size=max(decoder.world_size, max(ranks) + 1),
        ranks=ranks,
        past_stalls=[stall for _, history in stalls.values() for stall in history],
        # Each node counts the stalls that it saw, and they overlap.
        past_stall_count=max(count for count, _ in stalls.values()),
    )


def _snapshots(run: Run, problems: list[str], meter: Meter) -> Iterator[Named]:
    # Live first: the sidecar removes a spool only after it has saved it.
    for spool in run.spools:
        yield from live_snapshots(spool)
    # A fresh copy lists the files again, with any that it has saved meanwhile.
    for path in replace(run).files if run.spools else run.files:
        meter.add(meter.sizes.get(path, 0))
        try:
            yield path, Snapshot.read(path)
        except (DamagedTraceError, NotATraceError) as error:
            problems.append(f"{path} {error}")
        except EvidenceError as error:
            raise type(error)(f"{path} {error}") from None
        except OSError as error:
            problems.append(f"{path} cannot be read: {error.strerror}")


def _gaps(job: Job) -> list[str]:
    gaps = [f"There is no trace of {ranks_named(job.missing_ranks)}."] if job.missing_ranks else []
    if damaged := [number for number, rank in job.ranks.items() if rank.damaged_records]:
        gaps.append(f"Half-written or damaged records were skipped on {ranks_named(damaged)}.")
    running = [rank for rank in job.ranks.values() if not rank.ending and not rank.recording_ended]
    if old := [rank.rank for rank in running if time.time() - rank.observed_at > LIVE_SECONDS]:
        when = time.strftime("%F %T", time.localtime(job.ranks[old[0]].observed_at))
        gaps.append(f"The evidence on {ranks_named(old)} is as of {when}, when the job still ran.")
    if paused := {n: rank.recording_ended for n, rank in job.ranks.items() if rank.recording_ended}:
        gaps.append(f"Recording on {ranks_named(paused)} ended with {next(iter(paused.values()))}.")
    return gaps
