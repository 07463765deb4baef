"""How long after the first member each rank came to its calls, over time."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncclwatch.model.groups import Group
from ncclwatch.model.job import NS, Rank
from ncclwatch.model.lanes import LaneKey, Rows, split_by_lane
from ncclwatch.views.cast import Cast

MOST_BINS, CALLS_PER_BIN = 60, 2
# Rings hold no more than this of one lane, so numbers further apart cannot be of the same calls.
LONGEST_LANE = 1 << 22
Seconds = NDArray[np.float64]


class Lateness(NamedTuple):
    ranks: dict[int, Seconds]  # for each bin: the sum of its lateness, and the count of its calls
    span: float  # the seconds that the bins cover, up to the last call


def lateness_of(cast: Cast, groups: Collection[Group] | None) -> Lateness | None:
    lanes: dict[LaneKey, list[tuple[Rank, Rows]]] = defaultdict(list)
    timed = [r for r in cast.job.ranks.values() if r.has_history and len(r.columns)]
    for rank in timed:
        for key, membership, rows in split_by_lane(rank):
            is_exact = membership.exact_collectives if key.is_collective else membership.exact_sends
            is_chosen = groups is None or key.group in groups
            if is_exact and is_chosen and membership.is_numbered and len(rows):
                lanes[key].append((rank, rows))
    shared = [members for members in lanes.values() if len(members) > 1]
    if not shared:
        return None
    # A ring keeps a quiet group's last call for ever, so the map begins where the rings are whole.
    began = float(np.median([_whole_from(rank) - cast.offset(rank.rank) for rank in timed]))
    ended = max(rank.columns["issued_ns"][-1] / NS - cast.offset(rank.rank) for rank in timed)
    span = max(ended - began, 1e-6)
    longest = max(len(members[0][1]) for members in shared)
    bins = min(MOST_BINS, max(longest // CALLS_PER_BIN, min(longest, 8)))
    totals: dict[int, Seconds] = defaultdict(lambda: np.zeros((2, bins)))
    for members in shared:
        newest = max(int(rank.columns["seq"][rows[-1]]) for rank, rows in members)
        arrivals = []
        for rank, rows in members:
            back = newest - rank.columns["seq"][rows]
            kept = (back >= 0) & (back < LONGEST_LANE)
            at = rank.columns["issued_ns"][rows[kept]] / NS - cast.offset(rank.rank) - began
            arrivals.append((rank.rank, back[kept], at))
        first = np.full(max(int(back.max(initial=0)) for _, back, _ in arrivals) + 1, np.inf)
        for _, back, at in arrivals:
            first[back] = np.minimum(first[back], at)
        bin_of = (
            (np.nan_to_num(first, posinf=0).clip(0, span) * (bins / span))
            .astype(int)
            .clip(0, bins - 1)
        )
        for number, back, at in arrivals:
            totals[number][0] += np.bincount(bin_of[back], at - first[back], bins)
            totals[number][1] += np.bincount(bin_of[back], minlength=bins)
    return Lateness(dict(totals), span)


def _whole_from(rank: Rank) -> float:
    gaps = np.flatnonzero(np.diff(rank.columns["index"]) != 1)
    return float(rank.columns["issued_ns"][gaps[-1] + 1 if len(gaps) else 0] / NS)
