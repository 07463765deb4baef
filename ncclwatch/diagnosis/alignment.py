"""Make the members of a lane count alike, where a late `enable()` may have offset some."""

from ncclwatch.diagnosis.standing import Lane, Standing
from ncclwatch.model.columns import Columns
from ncclwatch.model.lanes import NEEDS_EVERYONE, LaneKey

Parts = dict[Standing, Lane]


def counts_alike(key: LaneKey, parts: Parts) -> bool:
    memberships = [lane.membership for lane in parts.values()]
    exact = [m.exact_collectives if key.is_collective else m.exact_sends for m in memberships]
    starts = {(m.first_seq, is_exact) for m, is_exact in zip(memberships, exact, strict=True)}
    return all(m.is_numbered for m in memberships) and (all(exact) or len(starts) == 1)


def has_graphs(parts: Parts) -> bool:
    return any(lane.membership.has_graphs for lane in parts.values())


def align(key: LaneKey, parts: Parts) -> bool:
    """Renumber the parts if they need it. False if their numbers cannot be compared."""
    if counts_alike(key, parts):
        return True
    if not key.is_collective or not all(lane.on_host for lane in parts.values()):
        return False
    shifts = _by_last_meeting(parts) or _by_open_calls(parts)
    # The furthest member keeps its numbers, which the report will quote.
    base = shifts[max(shifts, key=lambda lane: lane.issued + shifts[lane])]
    for lane, shift in shifts.items():
        lane.renumber(shift - base)
    return True


def _by_last_meeting(parts: Parts) -> dict[Lane, int] | None:
    """In a stalled job, the last finished call that needed everyone is the same call for all."""
    shifts = {}
    for standing, lane in parts.items():
        records = standing.columns.at(lane.rows)
        meetings = records["seq"][standing.over[lane.rows] & NEEDS_EVERYONE[records["op"]]]
        if not len(meetings):
            return None
        shifts[lane] = -int(meetings[-1])
    return shifts


def _by_open_calls(parts: Parts) -> dict[Lane, int]:
    """Members with an open call are level. The rest are behind, unless they may have passed it."""
    awaited = [s.columns.at(lane.open_rows[0]) for s, lane in parts.items() if len(lane.open_rows)]
    passable = {_signature(call) for call in awaited if not NEEDS_EVERYONE[call["op"]]}
    shifts = {}
    for standing, lane in parts.items():
        if len(lane.open_rows):
            shifts[lane] = 1 - int(lane.open_seqs[0])
        else:
            latest = [_signature(standing.columns.at(row)) for row in lane.rows[-1:]]
            shifts[lane] = int(not passable.isdisjoint(latest)) - lane.issued
    return shifts


def _signature(call: Columns) -> tuple[int, ...]:
    return tuple(int(call[name]) for name in ("op", "peer", "numel_in", "dtype"))
