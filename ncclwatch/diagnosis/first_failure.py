"""Tell the failure that came first from those that a launcher or a lost peer brought on."""

import signal

from ncclwatch.diagnosis.failures import Failure, first_of_each_rank, was_aborted_by_backend
from ncclwatch.model.job import Job, Rank
from ncclwatch.model.ops import State

# A large process closes its sockets seconds before it is seen to be dead.
DYING_SECONDS = 5.0
# A launcher's own kill can follow the first failure this closely.
LAUNCHER_SECONDS = 0.05
ONE_STROKE_SECONDS = 1.0


def crashes_in(job: Job, failures: list[Failure]) -> list[Failure]:
    """The first failure that was a rank's own, and the same failure on other ranks."""
    own = [failure for failure in first_of_each_rank(failures).values() if not failure.echo]
    # A death that nobody saw is dated too early, so any failure with a known cause goes before it.
    own.sort(key=lambda failure: not failure.is_timed_exactly and failure.ending_is_unexplained)
    while own:
        first = own[0]
        alike = [failure for failure in own if _is_alike(failure, first)]
        own = [failure for failure in own if not _is_alike(failure, first)]
        if first.at - failures[0].at > DYING_SECONDS:
            continue
        if first.ending is None or not first.ending.from_outside:
            if not _may_be_deliberate_or_provoked(job, first, alike):
                return alike
        elif (killed := _first_to_die(job, alike)) and _was_singled_out(job, killed, failures):
            return killed
    return []


def _is_alike(failure: Failure, first: Failure) -> bool:
    if first.exception and failure.exception:
        types = {one.exception.partition(":")[0] for one in (first, failure) if one.exception}
        return len(types) == 1 and failure.stack[-1:] == first.stack[-1:]
    return failure.text == first.text and abs(failure.at - first.at) <= ONE_STROKE_SECONDS


def _may_be_deliberate_or_provoked(job: Job, first: Failure, alike: list[Failure]) -> bool:
    if was_aborted_by_backend(first):
        return bool(job.missing_ranks) or len(alike) == job.world_size > 1
    chose_its_code = not first.exception and (first.exit_code or 0) > 0
    # A rank whose script is over may be about to give the same code, or have done so unseen.
    endings = filter(None, (rank.ending for rank in job.ranks.values()))
    undecided = sum(ending.clean and ending.exit_code is None for ending in endings)
    return chose_its_code and len(alike) + undecided == len(job.ranks)


def _first_to_die(job: Job, alike: list[Failure]) -> list[Failure]:
    """With no exit code, the launcher's victims look just like the rank that died first."""
    endings = [failure.ending for failure in alike if failure.ending]
    hosts = {job.ranks[failure.rank].host for failure in alike}
    whole_hosts = len(alike) == sum(rank.host in hosts for rank in job.ranks.values())
    if whole_hosts or endings[0].exit_code is not None:
        return alike
    if all(ending.witnessed for ending in endings):
        alike = [failure for failure in alike if failure.at - alike[0].at <= LAUNCHER_SECONDS]
    suspects = [failure for failure in alike if not _died_waiting(job.ranks[failure.rank])] or alike
    return suspects if len(suspects) == 1 else []


def _died_waiting(rank: Rank) -> bool:
    return bool((rank.columns["state"] == State.PENDING).any())


def _was_singled_out(job: Job, killed: list[Failure], failures: list[Failure]) -> bool:
    """Unlike a job that a user, a scheduler or its launcher ended as a whole."""
    first, ranks = killed[0], {failure.rank for failure in killed}
    ending, others = first.ending, [rank for n, rank in job.ranks.items() if n not in ranks]
    if ending is None or ending.exception:
        return False
    if not others:  # a launcher's report may name only the first to die
        return (
            job.ranks[first.rank].source == "log"
            and len(killed) == 1
            and ending.exit_code == -signal.SIGKILL
        )
    # Only one host's clock is fine enough to tell who was first.
    here = (f for f in failures if job.ranks[f.rank].host == job.ranks[first.rank].host)
    late_by = first.at - next(here).at
    noticed = any(failure.echo and failure.ending for failure in failures)
    if ending.exit_code == -signal.SIGKILL:
        same_stroke = (
            rank.ending
            and rank.ending.exit_code in (None, -signal.SIGKILL)
            and not (rank.ending.exit_code is None and noticed)
            and abs((rank.ending.died_at or 0) - (ending.died_at or 0)) <= ONE_STROKE_SECONDS
            for rank in others
        )
        in_time = late_by <= LAUNCHER_SECONDS or (failures[0].echo and not job.missing_ranks)
        return in_time and not all(same_stroke)
    outlived = any(not rank.ending and rank.observed_at > ending.at + 1 for rank in others)
    few = 2 * len(ranks) <= job.world_size and not job.missing_ranks
    late_by = first.at - failures[0].at
    in_time = late_by <= (LAUNCHER_SECONDS if ending.exit_code else ONE_STROKE_SECONDS)
    return few and in_time and (noticed or (outlived and ending.witnessed))
