"""How far each member of each lane has come: what it has issued, and what can have started."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

from ncclwatch.diagnosis.alignment import Parts, align
from ncclwatch.diagnosis.standing import Lane, LaneKey, Standing
from ncclwatch.model.ops import NO_PEER


class Meeting(NamedTuple):
    """The members of one numbered call, by what they have done about it."""

    absent: frozenset[int]  # have not issued it
    holders: frozenset[int]  # absent, stopped, or with earlier work in its way
    unseen: frozenset[int]
    passed_by_some: bool
    busy: frozenset[int]  # have issued it, and their device is seen to be at an earlier call
    entered_at: float  # when the last member issued it


class Positions:
    def __init__(self, standings: dict[int, Standing]) -> None:
        self.standings = standings
        self.parts: dict[LaneKey, Parts] = defaultdict(dict)
        for standing in standings.values():
            for key, lane in standing.lanes.items():
                self.parts[key][standing] = lane
        # Only lanes with an open call can keep anyone waiting.
        self.issued: dict[LaneKey, dict[int, int]] = {}
        self.unseen: dict[LaneKey, frozenset[int]] = {}
        for key, parts in self.parts.items():
            if any(len(lane.open_rows) for lane in parts.values()):
                self._survey(key, parts)
        self.started = {key: dict(positions) for key, positions in self.issued.items()}
        self.floor = {key: min(p.values(), default=np.inf) for key, p in self.issued.items()}
        self._hold_back_queued_work()
        self.meeting = cache(self._meeting)

    def first_unmet(self, key: LaneKey, lane: Lane) -> int | None:
        """Which of the lane's open calls is the first that some member has not started."""
        place = int(np.searchsorted(lane.open_seqs, self.floor[key], side="right"))
        return place if place < len(lane.open_seqs) else None

    def _survey(self, key: LaneKey, parts: Parts) -> None:
        members = set(key.members) - {NO_PEER}
        seen = [self.standings[member] for member in members if member in self.standings]
        comparable = align(key, parts if key.is_collective else _group_parts(key, seen) | parts)
        self.issued[key] = {
            standing.rank.rank: parts[standing].issued if standing in parts else 0
            for standing in (seen if comparable else ())
        }
        self.unseen[key] = frozenset(members - self.issued[key].keys())

    def _hold_back_queued_work(self) -> None:
        """On a device, a call cannot start before the rank's earlier work has finished."""
        held_from: dict[Standing, int] = {}
        lowered = set(self.floor)
        while lowered:
            key = lowered.pop()
            for standing, lane in self.parts[key].items():
                place = None if lane.on_host else self.first_unmet(key, lane)
                if place is not None and lane.open_rows[place] < held_from.get(standing, np.inf):
                    held_from[standing] = int(lane.open_rows[place])
                    lowered.update(self._hold_back(standing, held_from[standing]))

    def _hold_back(self, standing: Standing, row: int) -> Iterable[LaneKey]:
        for key, lane in standing.lanes.items():
            place = int(np.searchsorted(lane.open_rows, row, side="right"))
            if lane.on_host or place == len(lane.open_rows) or row in lane.open_rows:
                continue
            if standing.rank.rank in self.started[key]:
                started = self.started[key][standing.rank.rank] = int(lane.open_seqs[place]) - 1
                if started < self.floor[key]:
                    self.floor[key] = started
                    yield key

    def _meeting(self, key: LaneKey, seq: int) -> Meeting:
        absent = frozenset(rank for rank, issued in self.issued[key].items() if issued < seq)
        queued = {rank for rank, started in self.started[key].items() if started < seq}
        finished = {s.rank.rank for s, lane in self.parts[key].items() if lane.has_finished(seq)}
        stopped = {rank for rank in self.issued[key] if self.standings[rank].stopped} - finished
        busy, entered_at = set(), 0.0
        for standing, lane in self.parts[key].items():
            for row in lane.open_rows[lane.open_seqs == seq][:1].tolist():
                entered_at = max(entered_at, standing.time_of(standing.records["issued_ns"][row]))
                if (
                    not lane.on_host
                    and standing.oldest_queued is not None
                    and standing.oldest_queued < row
                ):
                    busy.add(standing.rank.rank)
        holders, unseen = absent | queued | stopped, self.unseen[key]
        return Meeting(absent, holders, unseen, bool(finished), frozenset(busy), entered_at)


def _group_parts(key: LaneKey, standings: list[Standing]) -> Parts:
    """An end that has not used a lane yet still tells, through the group, when it was enabled."""
    whole_group = LaneKey(key.group)
    return {s: s.lanes[whole_group] for s in standings if whole_group in s.lanes}
