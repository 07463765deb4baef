"""Walk back through call sites to the call that some ranks skipped or added.

Look-alike calls go on pairing up after that, each with a neighbour of its true partner.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ncclwatch.diagnosis.alignment import Parts
from ncclwatch.diagnosis.disagreements import Codes, signatures
from ncclwatch.diagnosis.standing import Standing
from ncclwatch.diagnosis.waiters import call_finding
from ncclwatch.model.frames import framework_frame, own_frames
from ncclwatch.model.lanes import LaneKey, Rows
from ncclwatch.model.verdict import Finding
from ncclwatch.model.wording import counted, ranks_named

LARGEST_SHIFT = 64
MOST_HISTORIES = 16
# Of the calls after the slip, the share that the shift must explain.
LEAST_FIT = 0.9
LEAST_GAIN = 2


class Slip(NamedTuple):
    place: int
    skipped: int  # negative for calls that were added
    gain: int  # how many more calls line up


@dataclass
class Divergence:
    ranks: list[int]
    others: list[int]
    is_minority: bool
    is_complete: bool  # every member left a trace
    convincing: bool  # it explains more than the one call at which the job stopped
    finding: Finding


def find_divergence(key: LaneKey, parts: Parts, last_seq: int) -> Divergence | None:
    first_seq = max(_unbroken_from(standing, lane.rows) for standing, lane in parts.items())
    rows: dict[Standing, Rows] = {}
    for standing, lane in parts.items():
        seqs = standing.columns["seq"][lane.rows]
        rows[standing] = lane.rows[(seqs >= first_seq) & (seqs <= last_seq + LARGEST_SHIFT)]
    histories = _histories(rows)
    if not 1 < len(histories) <= MOST_HISTORIES:
        return None
    codes: dict[object, int] = {}
    tokens = [_tokens(history[0], rows[history[0]], codes) for history in histories]
    most_common = [n for n, one in enumerate(histories[:4]) if len(one) == len(histories[0])]
    readings = {usual: slips for usual in most_common if (slips := _slips(tokens, usual))}
    if not readings:
        return None
    usual = max(readings, key=lambda n: _merit(readings[n]))
    slipped = readings[usual]
    number, slip = min(slipped.items(), key=lambda item: item[1].place)
    ranks = sorted(standing.rank.rank for n in slipped for standing in histories[n])
    others = sorted({standing.rank.rank for standing in parts} - set(ranks))
    maker = histories[usual if slip.skipped > 0 else number][0]
    skipped = slip.skipped
    at_once = Counter[int]()
    for n, one in slipped.items():
        at_once[one.place] += len(histories[n])
    if len(at_once) > 1:  # each of them slipped while the rest were still in step
        is_minority = 2 * max(at_once.values()) < len(key.members) == len(parts)
    else:
        is_minority = 2 * max(len(ranks), len(others)) > len(key.members)
    if len(at_once) == 1 and len(ranks) > len(others):
        # The history that we measured against was itself the odd one.
        ranks, others, skipped = others, ranks, -skipped
    count = "" if abs(skipped) == 1 else f" {counted(abs(skipped), 'call')} from"
    did = "skipped" if skipped > 0 else "added"
    # With little after it, skipping the rest of a step looks the same as adding to it.
    if skipped < 0 and slip.gain <= LEAST_GAIN and tokens[number][slip.place] in tokens[usual]:
        did, count = "went its own way with", ""
    first = ranks if len(at_once) == 1 else [standing.rank.rank for standing in histories[number]]
    lead = f"First divergence: unlike {ranks_named(others)}, {ranks_named(first)} {did}{count}"
    if not is_minority:
        makers = others if skipped > 0 else ranks
        lead = f"First divergence: only {ranks_named(makers)} made{count}"
    return Divergence(
        ranks=ranks,
        others=others,
        is_minority=is_minority,
        is_complete=len(parts) == len(key.members),
        convincing=slip.gain > LEAST_GAIN,
        finding=call_finding("cause", lead, ranks, maker, int(rows[maker][slip.place])),
    )


def _slips(tokens: list[Codes], usual: int) -> dict[int, Slip]:
    slips = {n: slip for n, own in enumerate(tokens) if (slip := _slip(tokens[usual], own))}
    # Ranks that take turns at two branches look shifted each by another amount.
    return slips if len({slip.skipped for slip in slips.values()}) == 1 else {}


def _merit(slips: dict[int, Slip]) -> tuple[int, int]:
    """The smallest shift that explains the most."""
    return -abs(next(iter(slips.values())).skipped), max(slip.gain for slip in slips.values())


def _unbroken_from(standing: Standing, rows: Rows) -> int:
    """The number from which the ring holds each of the lane's calls once."""
    seqs = standing.columns["seq"][rows]
    breaks = np.flatnonzero(np.diff(seqs) != 1)
    return int(seqs[breaks[-1] + 1 if len(breaks) else 0]) if len(seqs) else 0


def _histories(rows: dict[Standing, Rows]) -> list[list[Standing]]:
    """Ranks with the same call sites, the most common first, each led by its furthest rank."""
    alike: dict[bytes, list[Standing]] = defaultdict(list)
    by_length = sorted((s for s in rows if len(rows[s])), key=lambda s: -len(rows[s]))
    for standing in by_length:
        sites = standing.columns["stack"][rows[standing]].tobytes()
        known = (longer for longer in alike if longer.startswith(sites))
        alike[next(known, sites) if len(alike) <= MOST_HISTORIES else b""].append(standing)
    return sorted(alike.values(), key=len, reverse=True)


def _tokens(standing: Standing, rows: Rows, codes: dict[object, int]) -> Codes:
    """One number for each call site and signature, whatever the paths on the rank's host."""
    records, sites = standing.columns.at(rows), {}
    for stack_id in np.unique(records["stack"]).tolist():
        stack = standing.rank.stacks.get(stack_id, ())
        frames = (*own_frames(stack), framework_frame(stack))
        sites[stack_id] = tuple(frame.place for frame in frames if frame)
    calls = zip(records["stack"].tolist(), signatures(records).tolist(), strict=True)
    return np.array([codes.setdefault((sites[site], what), len(codes)) for site, what in calls])


def _slip(usual: Codes, own: Codes) -> Slip | None:
    """The one shift, from one place on, that makes the most calls line up."""
    length = min(len(usual), len(own))
    level = usual[:length] == own[:length]
    best: Slip | None = None
    for skipped in sorted(range(-LARGEST_SHIFT, LARGEST_SHIFT + 1), key=abs)[1:]:
        ahead, behind = (usual, own) if skipped > 0 else (own, usual)
        overlap = min(length, len(ahead) - abs(skipped))
        if overlap <= 0:
            continue
        shifted = ahead[abs(skipped) :][:overlap] == behind[:overlap]
        # Calls that the shift pushes past the end cannot be compared, and count for neither.
        gains = np.cumsum((shifted.astype(int) - level[:overlap])[::-1])
        tail = int(np.argmax(gains)) + 1
        gain, fits = int(gains[tail - 1]), shifted[-tail:].mean() >= LEAST_FIT
        if fits and gain > (best.gain if best else 0):
            best = Slip(overlap - tail, skipped, gain)
    return best
