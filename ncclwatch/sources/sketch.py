"""Build a `Rank` out of evidence that is thinner than a trace."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from ncclwatch.model.columns import FIELDS, RECORD, Columns
from ncclwatch.model.frames import Stack
from ncclwatch.model.groups import Group, Membership
from ncclwatch.model.job import NS, Rank, Source
from ncclwatch.model.ops import DTYPES, NO_PEER, OP_CODES, Awaited, Op, State
from ncclwatch.model.process import MAIN_THREAD

# An id with no note behind it, so that an all-to-all is not taken to be an even one.
UNKNOWN_SPLITS = 1
BLANK = dict.fromkeys(FIELDS, 0) | {"peer": NO_PEER, "splits": UNKNOWN_SPLITS}
BLANK |= {"awaited": Awaited.AT_ONCE}
# As c10d's C++ names them.
C10_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64"}
C10_DTYPES |= {"Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}


@lru_cache(maxsize=256)
def dtype_code(name: str | None) -> int:
    known = C10_DTYPES.get(name or "", (name or "").lower())
    return DTYPES.index(known if known in DTYPES else "other" if name else None)


def site_id(stack: Stack) -> int:
    """The same on every rank, as in a trace."""
    return abs(hash(stack))


@dataclass
class Sketch:
    rows: list[tuple[int, ...]] = field(default_factory=list)
    memberships: dict[Group, Membership] = field(default_factory=dict)
    group_ids: dict[Group, int] = field(default_factory=dict)
    stacks: dict[Stack, int] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)

    def join(self, membership: Membership) -> None:
        self.memberships[membership.group] = membership
        self.group_ids.setdefault(membership.group, len(self.group_ids) + 1)

    def add(self, op: Op, group: Group, stack: Stack = (), **fields: int) -> None:
        site = self.stacks.setdefault(stack, site_id(stack))
        row = BLANK | fields
        row["index"], row["op"] = len(self.rows) + 1, OP_CODES[op.kernel]
        row["group"], row["stack"] = self.group_ids[group], site
        self.rows.append(tuple(row.values()))

    def add_wait(
        self, op: Op, group: Group, since: float, failure: tuple[float, str] | None, **fields: Any
    ) -> None:
        fields |= {"issued_ns": int(since * NS), "blocked_ns": int(since * NS)}
        if failure:
            fields["finished_ns"], self.errors[len(self.rows) + 1] = (
                int(failure[0] * NS),
                failure[1],
            )
        self.add(op, group, state=State.FAILED if failure else State.PENDING, **fields)

    def evidence(self) -> dict[str, Any]:
        return {
            "columns": Columns.of(np.array(self.rows, RECORD)),
            "memberships": {self.group_ids[group]: m for group, m in self.memberships.items()},
            "stacks": {site: stack for stack, site in self.stacks.items()},
            "errors": self.errors,
        }

    def rank(self, number: int, source: Source, observed_at: float, **fields: Any) -> Rank:
        times: dict[str, Any] = dict.fromkeys(
            ("observed_at", "heartbeat_at", "device_read_at"), observed_at
        )
        unknown: dict[str, Any] = {
            "host": "",
            "pid": 0,
            "started_at": 0.0,
            "threads": {0: MAIN_THREAD},
        }
        return Rank(rank=number, source=source, **unknown | times | self.evidence() | fields)
