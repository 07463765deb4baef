"""Merge the sources of one run. The best one places the ranks, and the rest add what it lacks."""

from dataclasses import replace

from ncclwatch.model.job import NS, Job, Rank
from ncclwatch.sources.logs.job import FAILED_AT

BEST_FIRST = ("trace", "dump", "log", "stacks")


def merged(jobs: list[Job]) -> Job:
    def merit(job: Job) -> tuple[bool, int]:
        source = next((rank.source for rank in job.ranks.values()), "log")
        return source == "log" and not job.has_failed, BEST_FIRST.index(source)

    best, *others = sorted(jobs, key=merit)
    if not others:
        return best
    issued = (rank.columns["issued_ns"].max(initial=0) for rank in best.ranks.values())
    # The sources share no clock, so what is added counts as just after the job's last call.
    stopped_at = int(max(issued, default=0)) / NS + 0.001
    for other in others:
        best.world_size = max(best.world_size, other.world_size)
        best.unowned += [replace(e, at=stopped_at) for e in other.unowned if e.at < FAILED_AT]
        best.notices += other.notices
        best.has_failed |= other.has_failed
        if best.launcher_blames is None:
            best.launcher_blames = other.launcher_blames
        for number, rank in other.ranks.items():
            if number in best.ranks:
                _add_to(best.ranks[number], rank, stopped_at)
            elif not len(rank.columns) and (rank.is_placed or _failed_early(rank)):
                observed_at = max((r.observed_at for r in best.ranks.values()), default=stopped_at)
                best.ranks[number] = replace(
                    rank,
                    memberships={},
                    ending=None,
                    samples=[],
                    quotes=[],
                    raised=[],
                    started_at=0.0,
                    observed_at=observed_at,
                )
                _add_to(best.ranks[number], rank, stopped_at)
    best.ranks = dict(sorted(best.ranks.items()))
    return best


def are_one_run(traced: Job, other: Job, is_in_its_folder: bool) -> bool:
    """A job that ran at the same time may have left its log nearby, so something must tie them."""
    pairs = ((traced.ranks[n], rank) for n, rank in other.ranks.items() if n in traced.ranks)
    pids_agree = [ours.pid == theirs.pid for ours, theirs in pairs if theirs.pid]
    is_tied = any(pids_agree) if pids_agree else is_in_its_folder
    return is_tied and other.world_size <= traced.world_size


def _failed_early(rank: Rank) -> bool:
    return rank.source == "log" and rank.ending is not None and rank.ending.at < FAILED_AT


def _add_to(rank: Rank, other: Rank, at: float) -> None:
    rank.host, rank.pid = rank.host or other.host, rank.pid or other.pid
    rank.quotes += other.quotes
    if rank.source == "trace":
        rank.samples = sorted([*rank.samples, *other.samples], key=lambda sample: sample.at)
    else:
        rank.samples += [replace(sample, at=at) for sample in other.samples]
        rank.raised += [replace(raised, at=at) for raised in other.raised]
    if other.ending and _failed_early(other) and rank.ending is None:
        ended_at = at if other.ending.script_ended_at else None
        rank.ending = replace(other.ending, script_ended_at=ended_at, died_at=at)
