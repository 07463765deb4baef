"""How long each rank worked between a group's calls, less the time that it waited for others.

Only durations on one host are used, so the hosts' clocks do not matter.
"""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncclwatch.diagnosis.alignment import Parts
from ncclwatch.diagnosis.standing import Standing
from ncclwatch.model.job import NS
from ncclwatch.model.lanes import Rows
from ncclwatch.model.ops import Awaited, State

FEWEST_CALLS = 20
Seconds = NDArray[np.float64]


class Pace(NamedTuple):
    """Arrays have a row for each member, and a column for each stretch between two calls."""

    members: list[Standing]
    rows: Rows  # the calls around the stretches, so one column more
    worked: Seconds
    took: Seconds

    def last(self, stretches: int) -> "Pace":
        rows, worked, took = self.rows[:, -stretches - 1 :], self.worked, self.took
        return Pace(self.members, rows, worked[:, -stretches:], took[:, -stretches:])


def paces(parts: Parts) -> Iterator[Pace]:
    """Over all that the rings hold, and over its last quarter, for a rank that slowed down."""
    members = [standing for standing in parts if not standing.rank.damaged_records]
    rows = common_rows({standing: parts[standing] for standing in members})
    if len(members) < 2 or rows.shape[1] < FEWEST_CALLS:
        return
    times = [_clocks(standing, own) for standing, own in zip(members, rows, strict=True)]
    took, waited = (np.diff(np.array(column)) for column in zip(*times, strict=True))
    yield (whole := Pace(members, rows, took - waited, took))
    if (quarter := took.shape[1] // 4) >= FEWEST_CALLS:
        yield whole.last(quarter)


def common_rows(parts: Parts) -> Rows:
    """For each member, its rows of the calls that every member's ring still holds in context."""
    kept, seqs = [], []
    for standing, lane in parts.items():
        # Before a gap in the ring, the rank's waits in other groups are forgotten.
        gaps = np.flatnonzero(np.diff(standing.columns["index"]) != 1)
        rows = lane.rows[lane.rows > (gaps[-1] if len(gaps) else -1)]
        if lane.on_host:
            rows = rows[standing.columns["state"][rows] == State.FINISHED]
        kept.append(rows)
        seqs.append(standing.columns["seq"][rows])
    common = reduce(_intersection, seqs) if seqs else np.zeros(0, int)
    chosen = [rows[np.searchsorted(own, common)] for rows, own in zip(kept, seqs, strict=True)]
    return np.array(chosen, np.intp).reshape(len(parts), len(common))


def _intersection(one: Rows, other: Rows) -> Rows:
    return one if np.array_equal(one, other) else np.intersect1d(one, other)


def _clocks(standing: Standing, rows: Rows) -> tuple[Seconds, Seconds]:
    """At each of the calls: the time, and how much of it the calling thread has spent waiting."""
    records = standing.columns
    zero = records["issued_ns"][rows[0]]
    # torch's C++ waits out of our sight, and is taken to do so as soon as it has issued the call.
    unseen = (records["blocked_ns"] == 0) & (records["awaited"] == Awaited.LATER)
    began = np.where(unseen, records["issued_ns"], records["blocked_ns"])
    counts = (began > 0) & (records["finished_ns"] > began)
    counts &= np.isin(records["thread"], records["thread"][rows[[0, -1]]])
    order = np.flatnonzero(counts)[np.argsort(began[counts], kind="stable")]
    now = (records["issued_ns"][rows] - zero) / NS
    if not len(order):
        return now, np.zeros(len(rows))
    starts, ends = ((times[order] - zero) / NS for times in (began, records["finished_ns"]))
    ends = np.maximum.accumulate(ends)
    starts[1:] = np.maximum(starts[1:], ends[:-1])
    total = np.cumsum(ends - starts)
    edges = np.column_stack([starts, ends]).ravel()
    return now, np.interp(now, edges, np.column_stack([total - (ends - starts), total]).ravel())
