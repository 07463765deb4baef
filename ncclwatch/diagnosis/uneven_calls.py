"""Calls whose sizes may differ by rank. What one sends must still fit what another expects."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ncclwatch.diagnosis.alignment import Parts
from ncclwatch.diagnosis.standing import Standing
from ncclwatch.model.columns import Columns
from ncclwatch.model.lanes import LaneKey, Rows
from ncclwatch.model.ops import DTYPES, NO_PEER, OPS, State

IS_UNEVEN = np.array([op.name in ("all_to_all", "gather", "scatter") for op in OPS])
# 0 where it is not known.
BITS = np.array([int(bits[0]) if (bits := re.search(r"\d+", name or "")) else 0 for name in DTYPES])
CALLS_EXAMINED = 4
PAIRS_SHOWN = 3


class UnevenCall(NamedTuple):
    seq: int
    rows: dict[Standing, int]  # of the ranks that disagree
    about: str
    culprits: list[int]
    details: list[str]


def transfer_conflict(key: LaneKey, parts: Parts) -> UnevenCall | None:
    sender, receiver = sorted(parts, key=lambda standing: standing.rank.rank != key.source)
    if key._replace(source=NO_PEER) in receiver.lanes:
        return None  # receives from any rank have taken some of the messages
    sent, received = (standing.columns.at(parts[standing].rows) for standing in (sender, receiver))
    seqs, here, there = np.intersect1d(sent["seq"], received["seq"], return_indices=True)
    sent, received, on_host = sent.at(here), received.at(there), parts[sender].on_host
    if on_host and (sent["tag"] != received["tag"]).any():
        return None  # they pair up by tag, in another order
    size, room = (ends["numel_in"] * BITS[ends["dtype"]] for ends in (sent, received))
    # Gloo lets a message be smaller than its buffer.
    bad = np.flatnonzero((size > room if on_host else size != room) & (size > 0) & (room > 0))
    if not len(bad):
        return None
    places = {sender: here[bad[0]], receiver: there[bad[0]]}
    rows = {standing: int(parts[standing].rows[place]) for standing, place in places.items()}
    return UnevenCall(int(seqs[bad[0]]), rows, "size", [], [])


def uneven_conflicts(key: LaneKey, rows: dict[Standing, Rows]) -> Iterator[UnevenCall]:
    uneven = {}
    for standing, own in rows.items():
        uneven[standing] = own[IS_UNEVEN[standing.columns["op"][own]]]
        if not len(uneven[standing]):
            return
    names = ("seq", "numel_in", "numel_out", "state")
    joined = {n: np.concatenate([s.columns[n][own] for s, own in uneven.items()]) for n in names}
    for seq in _suspects(Columns(joined), key):
        calls = {
            standing: row
            for standing, own in uneven.items()
            for row in own[standing.columns["seq"][own] == seq].tolist()
        }
        ops = {OPS[standing.columns["op"][row]].name for standing, row in calls.items()}
        check = _crossed_splits if ops == {"all_to_all"} else _overflow
        if len(ops) == 1 and (conflict := check(key, seq, calls)):
            yield conflict


def _suspects(records: Columns, key: LaneKey) -> list[int]:
    """Comparing all pairs of all calls would be slow, and a bad call seldom finishes."""
    seqs, places = np.unique(records["seq"], return_inverse=True)
    surplus = np.bincount(places, records["numel_in"] - records["numel_out"])
    unbalanced = (surplus != 0) & (np.bincount(places) == len(key.members))
    unfinished = np.bincount(places, records["state"] != State.FINISHED) > 0
    chosen = [seqs[unbalanced][:CALLS_EXAMINED], seqs[unfinished][:CALLS_EXAMINED]]
    return [int(seq) for seq in np.unique(np.concatenate([*chosen, seqs[-CALLS_EXAMINED:]]))]


def _overflow(key: LaneKey, seq: int, calls: dict[Standing, int]) -> UnevenCall | None:
    """In a gather or a scatter, more is sent than there is room for."""
    records = {standing: standing.columns.at(row) for standing, row in calls.items()}
    sent, room = (sum(int(r[n]) for r in records.values()) for n in ("numel_in", "numel_out"))
    if len(calls) < len(key.members) or sent <= room:
        return None
    share = "numel_in" if OPS[next(iter(records.values()))["op"]].name == "gather" else "numel_out"
    usual = sorted(int(record[share]) for record in records.values())[len(records) // 2]
    odd = [standing.rank.rank for standing, record in records.items() if record[share] != usual]
    details = [f"{sent:,} elements are sent, and there is room for {room:,}"]
    return UnevenCall(seq, calls, "size", odd if 2 * len(odd) < len(calls) else [], details)


def _crossed_splits(key: LaneKey, seq: int, calls: dict[Standing, int]) -> UnevenCall | None:
    place_of = {rank: place for place, rank in enumerate(key.members)}
    shares = {s: found for s, row in calls.items() if (found := _shares(s, row, len(place_of)))}
    ranks = [standing.rank.rank for standing in shares]
    if not shares or not all(rank in place_of for rank in ranks):
        return None
    places = [place_of[rank] for rank in ranks]
    sent, expected = (np.array([both[way][places] for both in shares.values()]) for way in (0, 1))
    senders, receivers = np.nonzero(sent != expected.T)
    if not len(senders):
        return None
    details = [
        f"Rank {ranks[i]} sends {sent[i, j]:,} elements to rank {ranks[j]}, which expects"
        f" {expected[j, i]:,}"
        for i, j in zip(senders[:PAIRS_SHOWN], receivers, strict=False)
    ]
    in_every_pair = [
        n for n in {senders[0], receivers[0]} if all((senders == n) | (receivers == n))
    ]
    culprits = [ranks[in_every_pair[0]]] if len(in_every_pair) == 1 else []
    involved = {ranks[n] for n in np.union1d(senders, receivers)}
    rows = {standing: row for standing, row in calls.items() if standing.rank.rank in involved}
    return UnevenCall(seq, rows, "splits", culprits, details)


def _shares(standing: Standing, row: int, size: int) -> list[Rows] | None:
    """The elements for each member, and from each member. None if the splits are forgotten."""
    record = standing.columns.at(row)
    splits = standing.rank.splits.get(int(record["splits"])) if record["splits"] else ((), ())
    if splits is None:
        return None
    shares = []
    for given, numel in zip(splits, (record["numel_in"], record["numel_out"]), strict=True):
        # Splits count rows, and none means equal ones.
        weights = np.array(given or [1] * size)
        if len(weights) != size:
            return None
        shares.append(weights * int(numel) // max(int(weights.sum()), 1))
    return shares
