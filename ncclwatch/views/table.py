"""Every call as a row of one NumPy table, with names in place of codes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncclwatch.model.frames import telling_frame
from ncclwatch.model.job import NS, Rank
from ncclwatch.model.ops import DTYPES, OPS, REDUCE_OPS, State

NAMES = {
    "op": np.array([op.name for op in OPS], object),
    "dtype": np.array(DTYPES, object),
    "reduce_op": np.array(REDUCE_OPS, object),
    "state": np.array([state.name for state in State], object),
}
COLUMNS = np.dtype(
    [
        *(("rank", "i4"), ("host", "O"), ("group", "O"), ("seq", "i8"), ("op", "O")),
        *(("numel_in", "i8"), ("numel_out", "i8"), ("dtype", "O"), ("peer", "i4")),
        *(("reduce_op", "O"), ("state", "O"), ("site", "O")),
        *(("issued_at", "f8"), ("finished_at", "f8"), ("seconds", "f8")),
    ]
)


def calls_table(ranks: Sequence[Rank]) -> NDArray[np.void]:
    table, start = np.zeros(sum(len(rank.columns) for rank in ranks), COLUMNS), 0
    sites: dict[int, str | None] = {}  # a stack's id is the same on every rank
    for rank in ranks:
        columns, part = rank.columns, table[start : start + len(rank.columns)]
        start += len(columns)
        part["rank"], part["host"] = rank.rank, rank.host
        for name in ("seq", "numel_in", "numel_out", "peer"):
            part[name] = columns[name]
        for name, names in NAMES.items():
            part[name] = names[columns[name]]
        part["group"] = _looked_up(columns["group"], partial(_group, rank))
        part["site"] = _looked_up(columns["stack"], partial(_site, rank, sites))
        issued, finished = columns["issued_ns"], columns["finished_ns"]
        part["issued_at"], part["finished_at"] = (
            issued / NS,
            np.where(finished, finished / NS, np.nan),
        )
        part["seconds"] = np.where(finished, (finished - issued) / NS, np.nan)
    return table


def _looked_up(ids: NDArray[Any], name_of: Callable[[int], str | None]) -> NDArray[np.object_]:
    distinct = np.unique(ids)
    names = np.array([name_of(one) for one in distinct.tolist()], object)
    return names[np.searchsorted(distinct, ids)]


def _group(rank: Rank, group_id: int) -> str | None:
    membership = rank.memberships.get(group_id)
    return membership.group.label if membership else None


def _site(rank: Rank, known: dict[int, str | None], stack_id: int) -> str | None:
    if known.get(stack_id) is None:
        frame = telling_frame(rank.stacks.get(stack_id, ()))
        known[stack_id] = f"{frame.place} {frame.function}" if frame else None
    return known[stack_id]
