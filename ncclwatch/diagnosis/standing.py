"""Where one rank stood at one moment: what it had issued, and what of that was still open."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ncclwatch.model.calls import DESTROY, SetupCall
from ncclwatch.model.frames import Stack
from ncclwatch.model.groups import Membership, Progress
from ncclwatch.model.job import NS, Labels, Rank
from ncclwatch.model.lanes import NO_ROWS, LaneKey, Rows, split_by_lane
from ncclwatch.model.ops import State
from ncclwatch.model.process import MAIN_THREAD, STOPPED_STATES

# A rank takes a reading four times a second, unless it holds the GIL.
STALE_AFTER_SECONDS = 1.0


@dataclass(eq=False)
class Lane:
    """One rank's part in a lane."""

    membership: Membership
    rows: Rows  # of the rank's records
    open_rows: Rows
    open_seqs: NDArray[np.int64]
    issued: int  # the number of its latest call
    shift: int = 0  # added to its own numbers, to match those of the other members

    @property
    def on_host(self) -> bool:
        return self.membership.progress is Progress.HOST

    def renumber(self, shift: int) -> None:
        self.shift, self.issued, self.open_seqs = shift, self.issued + shift, self.open_seqs + shift

    def has_finished(self, seq: int) -> bool:
        return self.issued >= seq and seq not in self.open_seqs


class Standing:
    """Times are on the job's timeline, unless their name ends in `_ns`."""

    def __init__(self, rank: Rank, offset: float, moment: float | None) -> None:
        self.rank, self.offset, self.columns = rank, offset, rank.columns
        died_at = rank.ending.died_at if rank.ending else None
        last_known = (died_at or rank.observed_at) - offset
        self.at = last_known if moment is None else min(last_known, moment)
        self.dead = died_at is not None and self.at == last_known
        self.at_ns = int((self.at + offset) * NS)
        self.issued = self.columns["issued_ns"] <= self.at_ns
        self.issued &= self.columns["state"] != State.REJECTED.value
        finished_ns = self.columns["finished_ns"]
        self.over = self.issued & (finished_ns > 0) & (finished_ns <= self.at_ns)
        self.setup_calls = [s for s in rank.setup_calls if s.issued_at - offset <= self.at]
        self.lanes = self._lanes()

    def time_of(self, ns: int) -> float:
        return float(ns / NS - self.offset)

    def is_past(self, local_time: float | None) -> bool:
        return local_time is not None and local_time - self.offset <= self.at

    def is_blocked_in(self, row: int) -> bool:
        return bool(0 < self.columns["blocked_ns"][row] <= self.at_ns)

    def is_stale(self, local_time: float) -> bool:
        return self.at - (local_time - self.offset) > STALE_AFTER_SECONDS

    def thread_of(self, row: int) -> str:
        return self.rank.threads.get(int(self.columns["thread"][row]), MAIN_THREAD)

    def thread_for(self, key: LaneKey | None, like: str, running: Collection[str]) -> str:
        """The thread that makes the lane's calls: the last that did, or its peers' namesake."""
        rows = self.lanes[key].rows if key in self.lanes else ()
        known = running or self.thread_names
        candidates = (
            *map(self.thread_of, rows[-1:]),
            *([like] if not key or key.is_collective else []),
        )
        return next((name for name in candidates if name in known), MAIN_THREAD)

    @cached_property
    def thread_names(self) -> set[str]:
        return set(map(self.thread_of, np.unique(self.columns["thread"], return_index=True)[1]))

    @property
    def labels(self) -> Labels:
        return self.rank.labels_at(self.at + self.offset)

    @cached_property
    def last_call_site(self) -> Stack:
        rows = np.flatnonzero(self.issued)
        if len(rows):
            return self.rank.call(int(rows[-1])).stack
        return self.setup_calls[-1].stack if self.setup_calls else ()

    @cached_property
    def oldest_queued(self) -> int | None:
        """The row of the oldest work on the device that a fresh reading shows unfinished."""
        rows = self._open_on_device
        rows = rows[self.columns["state"][rows] != State.UNKNOWN.value]
        return (
            int(rows.min()) if len(rows) and not self.is_stale(self.rank.device_read_at) else None
        )

    def is_clear_up_to(self, row: int) -> bool:
        """Whether all earlier work on the device is over, or at least work issued after it is."""
        finished = np.flatnonzero(self.over[:row])
        since = int(finished[-1]) if len(finished) else -1
        rows, indexes = self._open_on_device, self.columns["index"]
        forgotten = int(indexes[row]) - (int(indexes[since]) if since >= 0 else 0) > row - since
        return not forgotten and not ((rows < row) & (rows > since)).any()

    @cached_property
    def open_queues(self) -> int:
        return sum(len(lane.open_rows) > 0 for lane in self.lanes.values() if not lane.on_host)

    @cached_property
    def last_finished(self) -> int:
        """The row of the latest call that is known to be over on the device, or -1."""
        queued = (lane.rows for lane in self.lanes.values() if not lane.on_host)
        return max(
            (int(rows.max(where=self.over[rows], initial=-1)) for rows in queued), default=-1
        )

    @cached_property
    def _open_on_device(self) -> Rows:
        queued = (lane.open_rows for lane in self.lanes.values() if not lane.on_host)
        return np.concatenate([NO_ROWS, *queued])

    @cached_property
    def issued_at(self) -> float:
        """When it made its latest call."""
        return self.time_of(self.columns["issued_ns"].max(where=self.issued, initial=0))

    @cached_property
    def open_setup(self) -> SetupCall | None:
        return next((s for s in self.setup_calls if not self.is_past(s.finished_at)), None)

    @cached_property
    def active_at(self) -> float:
        """When a call last began or ended."""
        latest_ns = self.columns["finished_ns"].max(where=self.over, initial=0)
        setup_times = (t for s in self.setup_calls for t in (s.issued_at, s.finished_at))
        times = [latest_ns / NS, *(t for t in setup_times if t and self.is_past(t))]
        return max(float(max(self.rank.started_at, *times) - self.offset), self.issued_at)

    @property
    def idle_seconds(self) -> float:
        return self.at - self.active_at

    @property
    def is_frozen(self) -> bool:
        """Our thread in it has not run of late, as when another holds the GIL."""
        return self.is_stale(self.rank.heartbeat_at)

    @cached_property
    def stopped(self) -> bool:
        if self.rank.ending is None and self.is_past(self.rank.observed_at):
            return self.rank.stopped
        sampled = [s for s in self.rank.samples if self.is_past(s.at)]
        return bool(sampled) and sampled[-1].state in STOPPED_STATES and not self.dead

    def left_at(self, key: LaneKey | None) -> float | None:
        """When it gave up its part in the lane, by ending or by teardown."""
        ending, lane = self.rank.ending, self.lanes.get(LaneKey(key.group)) if key else None
        # The threads of a script that has ended may go on making calls.
        ended_at = ending and (
            ending.at if ending.at - self.offset >= self.issued_at else ending.died_at
        )
        times = [ended_at, lane and lane.membership.destroyed_at]
        if self.open_setup and self.open_setup.function == DESTROY:
            times.append(self.open_setup.issued_at)
        past = [t - self.offset for t in times if isinstance(t, float) and self.is_past(t)]
        return min(past, default=None)

    def released_at(self, long: float) -> float:
        """When it last came out of a wait of its own that took at least `long` seconds."""
        began_ns = np.maximum(self.columns["issued_ns"], self.columns["blocked_ns"])
        was_long = self.over & (self.columns["finished_ns"] - began_ns >= long * NS)
        times = [self.columns["finished_ns"].max(where=was_long, initial=0) / NS]
        for setup in self.setup_calls:
            end = setup.finished_at
            if end and self.is_past(end) and end - setup.issued_at >= long:
                times.append(end)
        return float(max(times) - self.offset)

    def _lanes(self) -> dict[LaneKey, Lane]:
        seqs, lanes, has_issued_all = self.columns["seq"], {}, self.issued.all()
        is_open = ~self.over
        for key, membership, rows in split_by_lane(self.rank):
            rows = rows if has_issued_all else rows[self.issued[rows]]
            is_gone = not len(rows) or self.is_past(membership.destroyed_at)
            open_rows = NO_ROWS if is_gone else rows[is_open[rows]]
            first = membership.first_seq if key.is_collective else 0
            issued = max(int(seqs[rows].max()), first) if len(rows) else first
            if len(rows) or key.is_collective:
                lanes[key] = Lane(membership, rows, open_rows, seqs[open_rows], issued)
        return lanes
