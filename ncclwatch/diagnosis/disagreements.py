"""Find calls at the same position that cannot belong together."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ncclwatch.diagnosis.alignment import Parts, has_graphs
from ncclwatch.diagnosis.scene import Scene
from ncclwatch.diagnosis.standing import Standing
from ncclwatch.diagnosis.uneven_calls import UnevenCall, transfer_conflict, uneven_conflicts
from ncclwatch.model.columns import Columns
from ncclwatch.model.lanes import LaneKey, Rows
from ncclwatch.model.ops import OPS, SHARED_SIZE, State

NAMES = [op.name for op in OPS]
NAME_CODES = np.array([NAMES.index(name) for name in NAMES], np.int64)
SIZE_IS = {
    size: np.array([SHARED_SIZE.get(name) == size for name in NAMES])
    for size in ("numel_in", "numel_out")
}
TERMS = ("op", "root", "dtype", "size", "reduce op")
MIXER = np.array([3, 1 << 8, 1 << 32, 0x1E3779B97F4A7C15, 1 << 40], np.int64)
Codes = NDArray[np.int64]


@dataclass
class Disagreement:
    key: LaneKey
    seq: int
    rows: dict[Standing, int]  # each member's own call
    about: str
    sides: list[list[int]]  # ranks that agree with each other, the largest side first
    culprits: list[int]
    details: list[str] = field(default_factory=list)

    @property
    def at(self) -> float:
        """When two sides had made their calls."""
        times = {s.rank.rank: s.time_of(s.columns["issued_ns"][r]) for s, r in self.rows.items()}
        return sorted(min(times[rank] for rank in side) for side in self.sides)[:2][-1]


def terms(records: Columns) -> list[Codes]:
    """What the members must agree on, in the order of `TERMS`."""
    ops = records["op"]
    size = np.select([counts[ops] for counts in SIZE_IS.values()], [records[n] for n in SIZE_IS])
    return [NAME_CODES[ops], records["peer"], records["dtype"], size, records["reduce_op"]]


def signatures(records: Columns) -> Codes:
    weighted = zip(terms(records), MIXER, strict=True)
    return np.asarray(sum(term.astype(np.int64) * weight for term, weight in weighted))


def first_disagreement(scene: Scene) -> Disagreement | None:
    found = (d for key, parts in scene.comparable_lanes.items() for d in _in_lane(key, parts))
    return min(found, key=lambda disagreement: disagreement.at, default=None)


def _in_lane(key: LaneKey, parts: Parts) -> Iterator[Disagreement]:
    if not key.is_collective:
        if conflict := transfer_conflict(key, parts):
            yield _of_uneven(key, conflict)
        return
    rows = _single_calls(parts)
    if has_graphs(parts):
        # Their numbers may have drifted apart, so only calls that hang side by side are compared.
        rows = {s: own[s.columns["state"][own] == State.PENDING] for s, own in rows.items()}
        rows = {standing: own[:1] for standing, own in rows.items()}
    if (seq := _first_unequal(rows)) is not None:
        yield _by_vote(key, seq, rows, parts)
    for conflict in uneven_conflicts(key, rows):
        if conflict.seq != seq:
            yield _of_uneven(key, conflict)


def _single_calls(parts: Parts) -> dict[Standing, Rows]:
    """Calls that were coalesced share a number, and a ring may hold only some of them."""
    whole = {standing: lane.rows for standing, lane in parts.items()}
    seqs = {standing: standing.columns["seq"][rows] for standing, rows in _distinct(whole).items()}
    shared = np.unique(np.concatenate([s[1:][s[1:] == s[:-1]] for s in seqs.values()]))
    # Nothing is known of an operator that is not in the table.
    unknown = [own[s.columns["op"][parts[s].rows] == 0] for s, own in seqs.items()]
    if not len(shared) and not any(map(len, unknown)):
        return whole
    rows = {s: own[~np.isin(s.columns["seq"][own], shared)] for s, own in whole.items()}
    return {standing: own[standing.columns["op"][own] != 0] for standing, own in rows.items()}


def _distinct(rows: dict[Standing, Rows]) -> dict[Standing, Rows]:
    """Members that made the same calls share one array of rows, and one stands for them all."""
    return dict({(id(s.columns.memo), id(own)): (s, own) for s, own in rows.items()}.values())


def _first_unequal(rows: dict[Standing, Rows]) -> int | None:
    known_seqs = known = np.zeros(0, np.int64)
    unequal = []
    for standing, own_rows in _distinct(rows).items():
        seqs, own = standing.columns["seq"][own_rows], standing.columns.shared(signatures)[own_rows]
        if np.array_equal(seqs, known_seqs) and np.array_equal(own, known):
            continue
        common, here, there = np.intersect1d(seqs, known_seqs, return_indices=True)
        unequal += common[own[here] != known[there]][:1].tolist()
        known_seqs, firsts = np.unique(np.concatenate([known_seqs, seqs]), return_index=True)
        known = np.concatenate([known, own])[firsts]
    return min(unequal, default=None)


def _by_vote(key: LaneKey, seq: int, rows: dict[Standing, Rows], parts: Parts) -> Disagreement:
    calls: dict[Standing, int] = {}
    sides: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for standing, own_rows in rows.items():
        for row in own_rows[standing.columns["seq"][own_rows] == seq].tolist():
            calls[standing] = row
            own_terms = terms(standing.columns.at([row]))
            sides[tuple(int(term[0]) for term in own_terms)].append(standing.rank.rank)
    values = zip(TERMS, zip(*sides, strict=True), strict=True)
    differing = [name for name, told in values if len(set(told)) > 1]
    ranked = sorted(sides.values(), key=len, reverse=True)
    to_come = sum(lane.issued - lane.shift < seq for lane in parts.values())
    unheard = max(len(key.members) - len(calls) - to_come, 0)
    # The majority must hold however the others would have voted.
    lead = len(ranked[0]) - len(ranked[1])
    is_decided = lead > unheard and lead >= unheard + to_come
    culprits = sorted(rank for side in ranked[1:] for rank in side) if is_decided else []
    about = "op" if "op" in differing else " and ".join(differing)
    return Disagreement(key, seq, calls, about, ranked, culprits)


def _of_uneven(key: LaneKey, conflict: UnevenCall) -> Disagreement:
    sides = [[standing.rank.rank] for standing in conflict.rows]
    seq, rows, about, culprits, details = conflict
    return Disagreement(key, seq, rows, about, sides, culprits, details)
