"""The rows of a timeline."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncclwatch.model.calls import Call, SetupCall
from ncclwatch.model.job import Rank
from ncclwatch.views.cast import Row
from ncclwatch.views.deeds import Deed

SPAN = np.dtype([("row", "i8"), ("start", "f8"), ("blocked", "f8"), ("end", "f8"), ("style", "u1")])
Spans = NDArray[np.void]


class Style(IntEnum):
    FINISHED = 0
    UNFINISHED = 1
    BLAMED = 2


class Mark(NamedTuple):
    at: float
    kind: str  # sample, label, cause or end
    text: str


@dataclass
class Track:
    """One row. A folded row shows its first rank. Times are seconds from the timeline's zero.

    A span is in flight from `start`, and keeps its caller waiting from `blocked`. Its `row` is
    that of the rank's records, or -1 - n for its set-up call n.
    """

    row: Row
    rank: Rank | None
    spans: Spans
    alive: tuple[float, float]
    gaps: list[tuple[float, float]]  # in which a culprit kept the others waiting
    marks: list[Mark]
    caption: Deed | None

    def call(self, row: int) -> Call | SetupCall:
        assert self.rank is not None
        return self.rank.call(row) if row >= 0 else self.rank.setup_calls[-1 - row]
