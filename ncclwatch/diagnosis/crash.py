"""A rank raised, or was killed, before anything else went wrong."""

import signal

from ncclwatch.diagnosis.failures import (
    Failure,
    as_failure,
    failure_findings,
    first_of_each_rank,
    told_of,
    was_aborted_by_backend,
)
from ncclwatch.diagnosis.graph import WaitGraph
from ncclwatch.diagnosis.standing import Standing
from ncclwatch.diagnosis.waiters import waiter_findings
from ncclwatch.model.frames import telling_frame
from ncclwatch.model.job import Job
from ncclwatch.model.process import Origin
from ncclwatch.model.symptoms import BROKEN_GPU
from ncclwatch.model.verdict import Finding, Verdict
from ncclwatch.model.wording import agree, ranks_named, sentence

# A large process closes its sockets seconds before it is seen to be dead.
DYING_SECONDS = 5.0
# A launcher's own kill can follow the first failure this closely.
LAUNCHER_SECONDS = 0.05
ONE_STROKE_SECONDS = 1.0
SIGNAL_ADVICE: dict[int | None, str] = {
    -signal.SIGKILL: "Most often the kernel or the scheduler ran out of memory: see `dmesg -T` on"
    " {host}, or the job's accounting. Use fewer loader workers, or ask for more memory.",
    -signal.SIGSEGV: "Native code crashed at {place}. Check that library's build against torch's,"
    " or get a core dump with `ulimit -c unlimited`.",
    -signal.SIGBUS: "A mapped file ran out of room at {place}. Check that /dev/shm is not full.",
    -signal.SIGABRT: "Native code aborted. Its reason is in the stderr of {who}.",
}


def crashes_in(job: Job, failures: list[Failure]) -> list[Failure]:
    """The first failure that was a rank's own, and the same failure on other ranks."""
    own = [failure for failure in first_of_each_rank(failures).values() if not failure.echo]
    for first in own:
        alike = [failure for failure in own if _is_alike(failure, first)]
        late_by = first.at - failures[0].at
        if late_by > DYING_SECONDS:
            break
        if first.ending is None or not first.ending.from_outside:
            if not _may_be_deliberate_or_provoked(job, first, alike):
                return alike
        elif _was_singled_out(job, alike, failures, late_by):
            return alike
    return []


def _is_alike(failure: Failure, first: Failure) -> bool:
    if first.exception and failure.exception:
        types = {one.exception.partition(":")[0] for one in (first, failure) if one.exception}
        return len(types) == 1 and failure.stack[-1:] == first.stack[-1:]
    return failure.text == first.text and abs(failure.at - first.at) <= ONE_STROKE_SECONDS


def _may_be_deliberate_or_provoked(job: Job, first: Failure, alike: list[Failure]) -> bool:
    if was_aborted_by_backend(first):
        return bool(job.missing_ranks) or len(alike) == job.world_size > 1
    chose_its_code = not first.exception and first.ending and (first.ending.exit_code or 0) > 0
    return bool(chose_its_code) and len(alike) == len(job.ranks)


def _was_singled_out(
    job: Job, killed: list[Failure], failures: list[Failure], late_by: float
) -> bool:
    """Unlike a job that a user, a scheduler or its launcher ended as a whole."""
    first, ranks = killed[0], {failure.rank for failure in killed}
    ending, others = first.ending, [rank for n, rank in job.ranks.items() if n not in ranks]
    if ending is None or ending.exception or not others:
        return False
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
    in_time = late_by <= (LAUNCHER_SECONDS if ending.exit_code else ONE_STROKE_SECONDS)
    return few and in_time and (noticed or (outlived and ending.witnessed))


def unwinding_into(standing: Standing, row: int) -> Failure | None:
    """The exception whose `except` or `finally` block made this call."""
    index = standing.records["index"][row]
    for raised in standing.rank.raised:
        if raised.origin is Origin.HANDLED and raised.call_index == index:
            failure = as_failure(standing.rank, raised, standing.offset)
            return None if failure.echo else failure
    return None


def describe_crash(graph: WaitGraph, crashes: list[Failure], failures: list[Failure]) -> Verdict:
    first, culprits = crashes[0], sorted(crash.rank for crash in crashes)
    standing, who = graph.scene.everyone[first.rank], ranks_named(culprits)
    rank = standing.rank
    process = agree(culprits, f" ({rank.host}, pid {rank.pid})", "")
    text = sentence(f"{who}{process} {told_of(culprits, first)}")
    text += "" if first.stack or not standing.last_call_site else ". The last call was"
    labels = rank.labels_at(first.at + standing.offset)
    evidence = [Finding("culprit", text, culprits, first.stack or standing.last_call_site, labels)]
    waits = [wait for wait in graph.leading_to(culprits) if wait.waiter.rank.ending is None]
    evidence += waiter_findings(waits, culprits)
    evidence += failure_findings([failure for failure in failures if failure.rank not in culprits])

    frame = telling_frame(first.stack or standing.last_call_site)
    place = frame.place if frame else "its last call"
    exit_code = first.ending.exit_code if first.ending else None
    broken_gpu = BROKEN_GPU.search(first.exception or "")
    if broken_gpu:
        advice = "Stop using {host}, and check `nvidia-smi -q` and `dmesg` there for Xid errors."
    elif first.exception:
        advice = "Fix the error at {place}."
        advice += " The others only lost a peer." if len(culprits) < graph.job.world_size else ""
    else:
        advice = SIGNAL_ADVICE.get(exit_code, "See the output of {who}, and the logs of {host}.")
    stall = waits[0].as_stall() if waits else None
    certain = first.exception or first.stack or exit_code == -signal.SIGKILL
    return Verdict(
        kind="device" if broken_gpu else "crash",
        culprits=culprits,
        confidence="high" if certain else "medium",
        summary=f"{who} {told_of(culprits, first).partition(':')[0]}"
        + (" first" if len(failures) > len(crashes) else ""),
        evidence=evidence,
        advice=[advice.format(host=rank.host, place=place, who=who)],
        stall=stall,
        proven=bool(stall and stall.ongoing and waits[0].is_settled),
    )
