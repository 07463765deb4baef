"""Play the devices' queues forward, for a deadlock among calls that every member has issued."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncclwatch.diagnosis.alignment import Parts, counts_alike
from ncclwatch.diagnosis.standing import Standing
from ncclwatch.model.job import NS
from ncclwatch.model.lanes import LaneKey, Rows
from ncclwatch.model.ops import Awaited

# A host gets no further than this ahead of a device that hangs.
RUN_AHEAD_SECONDS, RUN_AHEAD_CALLS = 10.0, 1024


class Step(NamedTuple):
    """The start of a call, or the point from which the queue needs it to be over."""

    after_index: int
    is_wait: bool
    row: int
    call: tuple[LaneKey, int]


def stuck_heads(lanes: Mapping[LaneKey, Parts]) -> dict[Standing, int]:
    """For each rank whose queue cannot drain, the row of the call at which it stops."""
    queues: dict[Standing, list[Step]] = defaultdict(list)
    to_start: dict[tuple[LaneKey, int], int] = defaultdict(int)
    for key, parts in lanes.items():
        for standing in parts if counts_alike(key, parts) else ():
            for step in _steps(standing, key):
                queues[standing].append(step)
                to_start[step.call] += not step.is_wait

    rest = {standing: iter(sorted(queue)) for standing, queue in queues.items()}
    heads: dict[Standing, int] = {}
    waiting: dict[tuple[LaneKey, int], list[Standing]] = defaultdict(list)
    free = deque(rest)
    while free:
        heads.pop(standing := free.popleft(), None)
        for _, is_wait, row, call in rest[standing]:
            to_start[call] -= not is_wait
            if not to_start[call]:
                free.extend(waiting.pop(call, ()))
            elif is_wait:
                heads[standing] = row
                waiting[call].append(standing)
                break
    # A host that got far past its head shows that the job uses streams or buffers unknown to us.
    return heads if all(_is_within_reach(s, np.array(row), 1) for s, row in heads.items()) else {}


def _steps(standing: Standing, key: LaneKey) -> Iterator[Step]:
    lane = standing.lanes[key]
    if lane.on_host or standing.open_queues < 2:  # one lane alone cannot be out of order
        return
    recent = _is_within_reach(standing, lane.open_rows, 2)
    rows, seqs = lane.open_rows[recent], lane.open_seqs[recent]
    fields = (standing.columns[name][rows].tolist() for name in ("index", "awaited", "overlap"))
    for row, seq, index, awaited, overlap in zip(rows, seqs.tolist(), *fields, strict=True):
        yield Step(index, False, int(row), (key, seq))
        if overlap or awaited == Awaited.AT_ONCE:
            yield Step(index + overlap, True, int(row), (key, seq))


def _is_within_reach(standing: Standing, rows: Rows, times: int) -> NDArray[np.bool_]:
    ahead = standing.issued_at + standing.offset - standing.columns["issued_ns"][rows] / NS
    few = len(standing.columns) - rows <= times * RUN_AHEAD_CALLS
    return np.asarray(few & (ahead <= times * RUN_AHEAD_SECONDS) & (rows > standing.last_finished))
