"""Lanes: the runs of calls that pair up by number across ranks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncclwatch.model.columns import Columns
from ncclwatch.model.groups import Group, Membership, Progress
from ncclwatch.model.job import Rank
from ncclwatch.model.ops import OPS, Role

ROLES = list(Role)
ROLE_CODES = np.array([ROLES.index(op.role) for op in OPS])
NEEDS_EVERYONE = np.array([op.needs_everyone for op in OPS])
UNDESCRIBED = Membership(Group("?", "undefined", "unknown", ()), None, Progress.QUEUE)
Rows = NDArray[np.intp]
NO_ROWS = np.zeros(0, np.intp)


class LaneKey(NamedTuple):
    """A group's collectives, or its traffic from one rank to another."""

    group: Group
    source: int | None = None
    destination: int | None = None

    @property
    def is_collective(self) -> bool:
        return self.source is None

    @property
    def members(self) -> tuple[int, ...]:
        if self.source is None or self.destination is None:
            return self.group.members
        return self.source, self.destination


def split_by_lane(rank: Rank) -> Iterator[tuple[LaneKey, Membership, Rows]]:
    """In the order of the groups' ids, so that a group adopted anew comes after its older self."""
    me, rows_by_code = rank.rank, rank.columns.shared(_rows_by_code)
    for code in sorted(rows_by_code.keys() | {group_id << 30 for group_id in rank.memberships}):
        membership = rank.memberships.get(code >> 30, UNDESCRIBED)
        role, peer = ROLES[code >> 28 & 3], (code & (1 << 28) - 1) - 1
        ends = () if role is Role.COLLECTIVE else (me, peer) if role is Role.SEND else (peer, me)
        yield LaneKey(membership.group, *ends), membership, rows_by_code.get(code, NO_ROWS)


def _rows_by_code(columns: Columns) -> dict[int, Rows]:
    roles = ROLE_CODES[columns["op"]]
    peers = np.where(roles > 0, columns["peer"] + 1, 0)
    codes = columns["group"].astype(np.int64) << 30 | roles << 28 | peers
    order = np.argsort(codes, kind="stable")
    distinct, starts = np.unique(codes[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, starts[1:]), strict=False))
