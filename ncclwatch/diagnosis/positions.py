"""How far each member of each lane has come: what it has issued, and what can have started."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

from ncclwatch.diagnosis.alignment import Parts, align
from ncclwatch.diagnosis.replay import stuck_heads
from ncclwatch.diagnosis.standing import Lane, Standing
from ncclwatch.model.lanes import LaneKey
from ncclwatch.model.ops import NO_PEER
from ncclwatch.model.thresholds import PROOF_SECONDS


class Meeting(NamedTuple):
    """The members of one numbered call, by what they have done about it."""

    absent: frozenset[int]  # have not issued it
    holders: frozenset[int]  # absent, stopped, or with earlier work in its way
    unseen: frozenset[int]
    passed_by_some: bool
    busy: frozenset[int]  # have issued it, and their device is seen to be at an earlier call
    entered_at: float  # when the last member issued it


class Positions:
    def __init__(self, standings: dict[int, Standing], replay: bool) -> None:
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
        heads = stuck_heads(self.parts) if replay else {}
        self._hold_back_queued_work(heads or _seen_heads(standings.values()))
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

    def _hold_back_queued_work(self, heads: dict[Standing, int]) -> None:
        """On a device, a call cannot start before the work that it follows has finished."""
        lowered, held_after = set(self.floor), dict[Standing, int]()
        for standing, row in heads.items():
            key, lane = next(item for item in standing.lanes.items() if row in item[1].open_rows)
            lowered.update(self._hold_back(standing, row, [key]))
            awaited_at = held_after[standing] = _awaited_at(standing, lane, row)
            lowered.update(self._hold_back(standing, awaited_at, standing.lanes))
        while lowered:
            key = lowered.pop()
            for standing, lane in self.parts[key].items():
                if not lane.on_host and (place := self.first_unmet(key, lane)) is not None:
                    awaited_at = _awaited_at(standing, lane, int(lane.open_rows[place]))
                    if awaited_at < held_after.get(standing, np.inf):
                        held_after[standing] = awaited_at
                        lowered.update(self._hold_back(standing, awaited_at, standing.lanes))

    def _hold_back(self, standing: Standing, row: int, keys: Iterable[LaneKey]) -> list[LaneKey]:
        """Mark the calls after the row as not started, and return the lanes that this sets back."""
        me, lowered = standing.rank.rank, []
        for key in keys:
            lane = standing.lanes[key]
            # Coalesced calls share a number, and start together.
            seqs = lane.open_seqs[lane.open_rows > row]
            seqs = seqs[seqs > lane.open_seqs[lane.open_rows <= row].max(initial=-1)]
            if not lane.on_host and len(seqs) and me in self.started[key]:
                started = self.started[key][me] = min(self.started[key][me], int(seqs[0]) - 1)
                if started < self.floor[key]:
                    self.floor[key] = started
                    lowered.append(key)
        return lowered

    def _meeting(self, key: LaneKey, seq: int) -> Meeting:
        absent = frozenset(rank for rank, issued in self.issued[key].items() if issued < seq)
        queued = {rank for rank, started in self.started[key].items() if started < seq}
        finished = {s.rank.rank for s, lane in self.parts[key].items() if lane.has_finished(seq)}
        stopped = {rank for rank in self.issued[key] if self.standings[rank].stopped} - finished
        busy, entered_at = set(), 0.0
        for standing, lane in self.parts[key].items():
            for row in lane.open_rows[lane.open_seqs == seq][:1].tolist():
                entered_at = max(entered_at, standing.time_of(standing.columns["issued_ns"][row]))
                oldest = None if lane.on_host else standing.oldest_queued
                if oldest is not None and oldest < row:
                    busy.add(standing.rank.rank)
        holders, unseen = absent | queued | stopped, self.unseen[key]
        return Meeting(absent, holders, unseen, bool(finished), frozenset(busy), entered_at)


def _awaited_at(standing: Standing, lane: Lane, row: int) -> int:
    """The row after which the rank's other lanes depend on this call, or on one behind it."""
    rows = lane.open_rows[lane.open_rows >= row]
    return int((rows + standing.columns["overlap"][rows]).min())


def _seen_heads(standings: Iterable[Standing]) -> dict[Standing, int]:
    """The calls at which devices are seen to stand still."""
    still = (s for s in standings if not s.dead and s.idle_seconds >= PROOF_SECONDS)
    return {s: s.oldest_queued for s in still if s.oldest_queued is not None}


def _group_parts(key: LaneKey, standings: list[Standing]) -> Parts:
    """An end that has not used a lane yet still tells, through the group, when it was enabled."""
    whole_group = LaneKey(key.group)
    return {s: s.lanes[whole_group] for s in standings if whole_group in s.lanes}
