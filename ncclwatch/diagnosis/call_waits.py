"""Find the waits among collectives, sends and receives."""

from collections.abc import Iterator

import numpy as np

from ncclwatch.diagnosis.alignment import has_graphs
from ncclwatch.diagnosis.positions import Positions
from ncclwatch.diagnosis.standing import Lane, Standing
from ncclwatch.diagnosis.wait import Wait
from ncclwatch.model.lanes import LaneKey
from ncclwatch.model.ops import NO_PEER, Awaited, State
from ncclwatch.model.process import MAIN_THREAD
from ncclwatch.model.thresholds import stall_threshold


def call_waits(positions: Positions) -> Iterator[Wait]:
    for key in positions.issued:
        parts = {s: lane for s, lane in positions.parts[key].items() if len(lane.open_rows)}
        confirmed = {s: _first_confirmed(s, lane) for s, lane in parts.items()}
        unfinished_from = min(
            (int(parts[s].open_seqs[place]) for s, place in confirmed.items() if place is not None),
            default=None,
        )
        # Where some replay graphs, a rank can be ahead in number without waiting for anyone.
        needs_proof = has_graphs(positions.parts[key])
        for standing, lane in parts.items():
            if standing.dead or standing.stopped or (needs_proof and confirmed[standing] is None):
                continue
            if lane.on_host and not key.is_collective:
                yield from _host_transfer_waits(positions, key, standing, lane)
            elif wait := _numbered_wait(
                positions, key, standing, confirmed[standing], unfinished_from
            ):
                yield wait


def _first_confirmed(standing: Standing, lane: Lane) -> int | None:
    """Which of the lane's open calls is the first that was seen to be unfinished."""
    records = standing.columns.at(lane.open_rows)
    blocked = (records["blocked_ns"] > 0) & (records["blocked_ns"] <= standing.at_ns)
    # A call that ended after this moment was unfinished at it, unless only a later wait told us.
    pending = (records["state"] != State.UNKNOWN.value) & (records["blocked_ns"] <= standing.at_ns)
    if not lane.on_host and standing.is_stale(standing.rank.device_read_at):
        pending[:] = False
    places = np.flatnonzero(blocked | pending)
    return int(places[0]) if len(places) else None


def _numbered_wait(
    positions: Positions,
    key: LaneKey,
    standing: Standing,
    confirmed: int | None,
    unfinished_from: int | None,
) -> Wait | None:
    """The rank's oldest call in the lane that counts as unfinished. Later ones wait for it."""
    lane = standing.lanes[key]
    unmet = positions.first_unmet(key, lane)
    if (
        confirmed is not None
        and confirmed != unmet
        and _only_seems_open(positions, key, standing, confirmed)
    ):
        confirmed = None
    places = [place for place in (confirmed, unmet) if place is not None]
    if not places and not lane.on_host:
        # Without a reading of its own, the rank may be blocked on a call that it has issued.
        hung_for_others = unfinished_from is not None and lane.open_seqs[-1] >= unfinished_from
        if hung_for_others or positions.unseen[key]:
            places = [len(lane.open_rows) - 1]
    if not places:
        return None
    place = min(places)
    seq = int(lane.open_seqs[place])
    meeting = positions.meeting(key, seq)
    me, row = standing.rank.rank, int(lane.open_rows[place])
    if meeting.holders == {me} or (not meeting.holders and me in meeting.busy):
        return None  # it is only queued behind this rank's own earlier work
    left_open = not lane.on_host and standing.columns["awaited"][row] == Awaited.NOT_YET.value
    if left_open and not key.is_collective:
        return None  # a transfer that is merely posted
    wait = _wait(standing, key, row, confirmed is not None)
    wait.seq, wait.holders, wait.unseen = seq, meeting.holders or meeting.busy, meeting.unseen
    if meeting.holders:
        record = standing.columns.at(row)
        # Later work has finished, and nothing says that the rank has come to need this call.
        left_open |= (
            record["awaited"] == Awaited.LATER.value
            and not record["overlap"]
            and standing.last_finished > row
        )
        wait.soft = left_open or me in meeting.holders or (confirmed is None and lane.on_host)
    else:
        # The call could not begin before its last member came.
        wait.since = wait.since if meeting.unseen else max(wait.since, meeting.entered_at)
        wait.soft = confirmed is None
    if not lane.on_host:
        # Only a call that its rank awaited at once is sure to keep that rank's later ones back.
        wait.certain = standing.columns["awaited"][row] == Awaited.AT_ONCE.value
    return wait


def _only_seems_open(positions: Positions, key: LaneKey, standing: Standing, place: int) -> bool:
    """A rank that holds the GIL cannot note the end of a call that others have finished."""
    meeting = positions.meeting(key, int(standing.lanes[key].open_seqs[place]))
    return standing.is_frozen and meeting.passed_by_some and not meeting.absent


def _host_transfer_waits(
    positions: Positions, key: LaneKey, standing: Standing, lane: Lane
) -> Iterator[Wait]:
    """Gloo pairs sends and receives by tag, and one that is merely posted keeps nobody waiting."""
    me = standing.rank.rank
    peers = set(key.members) - {me}
    if peers == {NO_PEER}:  # a receive from any rank singles one out only if there is just one
        peers = set(key.group.members) - {me} if len(key.group.members) == 2 else set()
    for place, row in enumerate(lane.open_rows.tolist()):
        if not standing.is_blocked_in(row):
            continue
        wait = _wait(standing, key, row, confirmed=True)
        wait.since = max(wait.since, standing.time_of(standing.columns["blocked_ns"][row]))
        wait.seq = int(lane.open_seqs[place])
        for peer in peers:
            other = positions.standings.get(peer)
            behind = positions.issued[key].get(peer, wait.seq) < wait.seq
            if other is None:
                wait.unseen = frozenset(peers)
            elif behind or other.stopped or not _is_posted(other, key, standing, row):
                wait.holders = frozenset(peers)
        # Another thread may hold the GIL, and the transfer be long done.
        if not (standing.is_frozen and _peer_is_done(positions, key, wait)):
            yield wait


def _is_posted(peer: Standing, key: LaneKey, waiter: Standing, row: int) -> bool:
    sending = key.source == waiter.rank.rank
    keys = [key, key._replace(source=NO_PEER)] if sending else [key._replace(source=peer.rank.rank)]
    tag = waiter.columns["tag"][row]
    lanes = (peer.lanes[candidate] for candidate in keys if candidate in peer.lanes)
    return any(tag in peer.columns["tag"][lane.open_rows] for lane in lanes)


def _peer_is_done(positions: Positions, key: LaneKey, wait: Wait) -> bool:
    return bool(positions.issued[key]) and positions.meeting(key, wait.seq).passed_by_some


def _wait(standing: Standing, key: LaneKey, row: int, confirmed: bool) -> Wait:
    timeout = standing.lanes[key].membership.timeout
    threshold = stall_threshold(timeout, standing.rank.stall_seconds)
    since = standing.time_of(_last_advance_ns(standing, key, row, confirmed))
    return Wait(standing, row, key, since, timeout, threshold, confirmed=confirmed)


def _last_advance_ns(standing: Standing, key: LaneKey, row: int, confirmed: bool) -> int:
    """A call that is left open while its rank gets on with later ones is not a stall."""
    record, later = standing.columns.at(row), standing.columns.at(slice(row, None))
    if not confirmed and not standing.lanes[key].on_host:
        return int(later["issued_ns"].max(where=standing.issued[row:], initial=0))
    done = standing.over[row:] & (later["state"] == State.FINISHED.value)
    # A thread that listens for messages may sit in a receive for as long as the job runs.
    listener = not key.is_collective and standing.thread_of(row) != MAIN_THREAD
    if not listener:
        done &= later["thread"] == record["thread"]
    return int(later["finished_ns"].max(where=done, initial=int(record["issued_ns"])))
