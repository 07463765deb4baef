"""What went wrong first. Whatever follows it may be a mere consequence."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ncclwatch.model.frames import Stack
from ncclwatch.model.job import NS, Job, Rank
from ncclwatch.model.ops import State

TIMEOUT = re.compile(r"timed? ?out|failed to pass monitoredBarrier", re.IGNORECASE)
LOST_PEER = re.compile(
    r"connect|closed|socket|broken pipe|reset by|(read|write) error|failed to recv|nccl",
    re.IGNORECASE,
)
# Gloo also says "timed out" of a connection that was refused, or had already been closed.
SHORTEST_LIMIT = 0.5


@dataclass(frozen=True)
class Failure:
    rank: int
    at: float  # on the job's timeline
    text: str  # follows the rank's name
    stack: Stack
    in_a_call: bool
    timed_out_after: float | None = None


def failures_in(job: Job, offsets: dict[str, float]) -> list[Failure]:
    """Earliest first."""
    found = (f for rank in job.ranks.values() for f in _failures(rank, offsets[rank.host]))
    return sorted(found, key=lambda failure: failure.at)


def _failures(rank: Rank, offset: float) -> Iterator[Failure]:
    ending = rank.ending
    if ending is not None and not ending.clean and rank.recording_ended is None:
        yield Failure(rank.rank, ending.at - offset, ending.describe(), ending.stack, False)
    fatal_error = (ending.exception or "") if ending and not ending.clean else ""

    records = rank.records
    failed = records["state"] == State.FAILED
    issued_well = records["issued_ns"][~failed & (records["state"] != State.REJECTED)]
    carried_on_at = issued_well.max(initial=0) / NS
    calls = [rank.call(int(row)) for row in np.flatnonzero(failed)[-64:]]
    attempts = [(c.op, c.issued_at, c.finished_at, c.error, c.stack) for c in calls] + [
        (s.function, s.issued_at, s.finished_at, s.error, s.stack) for s in rank.setup_calls[-1:]
    ]
    for name, issued_at, failed_at, error, stack in attempts:
        # Other errors are the backend's complaints about arguments, which scripts may catch.
        if not error or not failed_at or not (TIMEOUT.search(error) or LOST_PEER.search(error)):
            continue
        if carried_on_at < failed_at or error[:100] in fatal_error:
            waited = failed_at - issued_at
            timed_out = (
                TIMEOUT.search(error) and "refused" not in error and waited >= SHORTEST_LIMIT
            )
            text = f"failed in {name} with {error.splitlines()[0]}"
            limit = waited if timed_out else None
            yield Failure(rank.rank, failed_at - offset, text, stack, True, limit)


def killed_together(job: Job, failures: list[Failure]) -> set[int]:
    """The ranks that one outside hand ended, if all the others only noticed their going."""
    noticed = {failure.rank for failure in failures if failure.in_a_call}
    endings = {n: rank.ending for n, rank in job.ranks.items() if n not in noticed}
    if not all(ending and ending.from_outside for ending in endings.values()):
        return set()
    causes = {ending.exit_code for ending in endings.values() if ending and not ending.exception}
    return set(endings) if len(causes - {None}) <= 1 else set()
