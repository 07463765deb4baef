"""Which stretch of a job a timeline shows, and where its zero lies."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncclwatch.model.calls import Call
from ncclwatch.model.job import NS, Job, Rank
from ncclwatch.model.lanes import Rows
from ncclwatch.model.verdict import Finding
from ncclwatch.views.cast import Cast
from ncclwatch.views.tracks import Track

CALLS_IN_WINDOW, FEWEST_IN_WINDOW, FURTHEST_CAUSE = 12, 3, 120
# Of the width, for a wait that would otherwise squeeze the steps before it.
WAIT_SHARE = 0.5
SHORTEST_WINDOW = 1e-3
ENDS = ("issued_ns", "finished_ns")
LAST_CALL, LATE_CALL, UNEQUAL_CALLS = "the last call", "the last late call", "the calls that differ"


class Window(NamedTuple):
    start: float
    end: float
    knee: float | None = None  # from here on, time is compressed

    @property
    def compression(self) -> float:
        if self.knee is None:
            return 1.0
        return (self.end - self.knee) / (self.knee - self.start) * (1 - WAIT_SHARE) / WAIT_SHARE


def is_timed(job: Job) -> bool:
    return any(rank.has_history for rank in job.ranks.values())


def has_durations(job: Job) -> bool:
    return any(rank.has_durations for rank in job.ranks.values())


def zero_of(cast: Cast) -> tuple[float, str]:
    """The incident on the job's timeline, and what to call it."""
    if began := [w.began_at for w in cast.situation.waiting if w.began_at is not None]:
        return min(began), "the start of the wait"
    calls = (f.call for f in cast.verdict.evidence if isinstance(f.call, Call))
    if cast.verdict.kind == "mismatch" and (call := next(calls, None)):
        return call.issued_at - cast.offset(call.rank), UNEQUAL_CALLS
    for number in sorted(cast.culprits)[:1] if cast.verdict.kind == "slow" else ():
        rank = cast.job.ranks[number]
        for row in late_rows(rank, cast.findings[number])[-1:]:
            return rank.columns["issued_ns"][row] / NS - cast.offset(number), LATE_CALL
    failed = (n for n in cast.culprits if n in cast.job.ranks)
    ends = [e.at - cast.offset(n) for n in failed if (e := cast.job.ranks[n].ending)]
    if ends and cast.verdict.kind != "slow":
        return min(ends), "the failure"
    latest = ((r.last_call_at or r.observed_at) - cast.offset(n) for n, r in cast.job.ranks.items())
    return max(latest, default=0.0), LAST_CALL


def window_of(cast: Cast, tracks: list[Track], zero: float, zero_is: str) -> Window:
    """The last steps before the incident, and the wait that followed."""
    tracks = [track for track in tracks if len(track.spans)]
    starts = [track.spans["start"][track.spans["row"] >= 0] for track in tracks]
    lead = max(float(np.median([_lead(-own[::-1]) for own in starts] or [0])), SHORTEST_WINDOW)
    for track in tracks:
        for mark in track.marks:
            is_near = np.count_nonzero(track.spans["start"] > mark.at) <= FURTHEST_CAUSE
            lead = max(lead, -1.1 * mark.at) if mark.kind == "cause" and is_near else lead
    if zero_is in (LAST_CALL, LATE_CALL):
        return Window(-lead, 0.03 * lead)
    if zero_is == UNEQUAL_CALLS:
        return Window(-lead, max(lead / 2, *map(_lead, starts)))
    waits = cast.situation.waiting
    end = max((w.began_at + w.seconds - zero for w in waits if w.began_at), default=0.0)
    has_steps = is_timed(cast.job) and any((own < 0).any() for own in starts)
    if end > 0 and not has_steps and (has_durations(cast.job) or not is_timed(cast.job)):
        return Window(-0.04 * end, end)  # there are no earlier steps to make room for
    unfinished = (track.spans["start"][track.spans["style"] > 0] for track in tracks)
    arrived = max((float(own[0]) for own in unfinished if len(own)), default=0.0)
    knee = max(0.12 * lead, 1.1 * arrived if arrived < max(2 * lead, end / 100) else 0.0)
    lead = max(lead, knee / 4)
    return (
        Window(-lead, end, knee) if end > 2 * knee + 1.5 * lead else Window(-lead, max(end, knee))
    )


def late_rows(rank: Rank, finding: Finding) -> Rows:
    """A slow rank's calls at the finding's site, less any that it was clearly sooner to reach."""
    columns = rank.columns
    sites = [site for site, stack in rank.stacks.items() if stack == finding.stack]
    rows = np.flatnonzero(np.isin(columns["stack"][1:], sites)) + 1
    took = columns["issued_ns"][rows] - np.maximum(*(columns[n][rows - 1] for n in ENDS))
    low, high = np.quantile(took, (0.1, 0.9)) if len(rows) else (0, 0)
    return rows[took > (low + high) / 2] if high > 1.2 * low else rows


def _lead(distances: NDArray[np.float64]) -> float:
    """How far from zero its next few calls reach, less any pause that would dwarf them."""
    ages = distances[distances > 0][:CALLS_IN_WINDOW]
    dwarfing = np.flatnonzero(ages[FEWEST_IN_WINDOW:] > 10 * ages[FEWEST_IN_WINDOW - 1 : -1])
    kept = ages[: FEWEST_IN_WINDOW + dwarfing[0]] if len(dwarfing) else ages
    return 1.05 * float(kept[-1]) if len(kept) else 0.0
