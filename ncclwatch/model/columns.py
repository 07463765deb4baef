"""A rank's calls, stored by column. The ranks of a job mostly make the same calls, so they share
every column but their times, and what is worked out from those is worked out once.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

RECORD = np.dtype(
    [
        *((name, "u8") for name in ("index", "thread", "stack", "splits")),
        *((name, "i8") for name in ("seq", "numel_in", "numel_out", "tag")),
        *((name, "i8") for name in ("issued_ns", "blocked_ns", "finished_ns")),
        ("group", "u4"),
        ("peer", "i4"),
        *((name, "u1") for name in ("op", "dtype", "reduce_op", "state", "awaited", "overlap")),
    ]
)
FIELDS = RECORD.names or ()
TIMES = ("issued_ns", "blocked_ns", "finished_ns")
# What was called, as against when, by whom and how it went.
SCRIPT = ("index", "seq", "group", "peer", "op", "dtype", "reduce_op", "numel_in", "numel_out")
TYPES = {name: RECORD[name] for name in FIELDS}
LOOKED_BACK = 8
T = TypeVar("T")
Column = NDArray[Any]


class Columns(dict[str, Column]):
    """Its length is the number of calls. The columns must not be changed."""

    __slots__ = ("memo",)

    def __init__(
        self, columns: Mapping[str, Column], memo: dict[object, Any] | None = None
    ) -> None:
        super().__init__(columns)
        self.memo = {} if memo is None else memo

    @classmethod
    def of(cls, table: NDArray[np.void] | Mapping[str, Column]) -> "Columns":
        return cls({name: table[name].astype(TYPES[name]) for name in FIELDS})

    def __len__(self) -> int:
        return len(self["index"])

    def at(self, rows: Any) -> "Columns":
        """Those rows, or with a single number, that row's values."""
        return _Selection(self, rows)

    def shared(self, work_out: Callable[["Columns"], T]) -> T:
        """For a function that reads only the fields of `SCRIPT`."""
        if work_out not in self.memo:
            self.memo[work_out] = work_out(self)
        result: T = self.memo[work_out]
        return result

    def table(self) -> NDArray[np.void]:
        table = np.empty(len(self), RECORD)
        for name in FIELDS:
            table[name] = self[name]
        return table


class _Selection(Columns):
    """It copies a column only when that is asked for."""

    __slots__ = ("rows", "whole")

    def __init__(self, whole: Columns, rows: Any) -> None:
        self.whole, self.rows, self.memo = whole, rows, {}

    def __missing__(self, name: str) -> Column:
        column: Column = self.whole[name][self.rows]
        self[name] = column
        return column


class ColumnPool:
    """Makes the `Columns` of one job."""

    def __init__(self) -> None:
        self.recent: dict[str, deque[tuple[bytes, Column]]] = defaultdict(
            lambda: deque(maxlen=LOOKED_BACK)
        )
        # The columns are kept, so that no other object can come to have their ids.
        self.memos: dict[tuple[int, ...], tuple[dict[object, Any], list[Column]]] = {}

    def columns(self, table: NDArray[np.void] | Mapping[str, Column]) -> Columns:
        columns = {name: self._column(name, np.array(table[name], TYPES[name])) for name in FIELDS}
        script = [columns[name] for name in SCRIPT]
        return Columns(columns, self.memos.setdefault(tuple(map(id, script)), ({}, script))[0])

    def _column(self, name: str, column: Column) -> Column:
        if name in TIMES:
            return column
        content, recent = column.tobytes(), self.recent[name]
        for known, shared in recent:
            if known == content:
                return shared
        if len(column) and (column == column[0]).all():  # such as the process's own thread id
            kept = np.broadcast_to(column[:1].copy(), len(column))
        else:
            kept = np.frombuffer(content, column.dtype)
        recent.appendleft((content, kept))
        return kept
