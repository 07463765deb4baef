"""Between which two of its calls a slow rank loses its time."""

from collections import Counter

import numpy as np

from ncclwatch.diagnosis.standing import Standing
from ncclwatch.model.frames import Stack
from ncclwatch.model.lanes import Rows

Stretch = tuple[Stack, Stack]
Span = tuple[Standing, Rows]


def costliest_stretch(slow: Span, typical: Span) -> Stretch:
    own, usual = _work_by_stretch(*slow), Counter[object]()
    for stretch, spent in _work_by_stretch(*typical).items():
        usual[_places(stretch)] += spent
    return max(own, key=lambda stretch: own[stretch] - usual[_places(stretch)])


def _work_by_stretch(standing: Standing, rows: Rows) -> dict[Stretch, int]:
    """Nanoseconds from the end of one call, in any group, to the start of the next."""
    before, after = (standing.columns.at(slice(rows[0] + n, rows[-1] + n)) for n in (0, 1))
    over = before["finished_ns"] <= after["issued_ns"]
    free_from = np.maximum(before["issued_ns"], np.where(over, before["finished_ns"], 0))
    sites = np.column_stack([before["stack"], after["stack"]])
    pairs, kinds = np.unique(sites, axis=0, return_inverse=True)
    totals = np.bincount(kinds.ravel(), after["issued_ns"] - free_from)
    stacks = standing.rank.stacks
    return {
        (stacks.get(first, ()), stacks.get(second, ())): int(total)
        for (first, second), total in zip(pairs.tolist(), totals, strict=True)
    }


def _places(stretch: Stretch) -> object:
    """The same on every host, wherever the code is installed."""
    return tuple(tuple(frame.place for frame in stack) for stack in stretch)
