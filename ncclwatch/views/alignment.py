"""A group's calls by rank and sequence number, around the place where the ranks part."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncclwatch.model.calls import Call
from ncclwatch.model.frames import telling_frame
from ncclwatch.model.groups import Group
from ncclwatch.model.lanes import ROLE_CODES, Rows
from ncclwatch.model.ops import SHARED_SIZE, State
from ncclwatch.views.cast import Cast, Row

COLUMNS, COLUMNS_AFTER = 9, 2
CELL_FIELDS = ("op", "stack", "peer", "dtype", "reduce_op", "numel_in", "numel_out", "state")


class Content(NamedTuple):
    """What a cell tells of its call."""

    op: str
    size: str
    dtype: str
    root: str
    reduce_op: str
    line: str


class Cell(NamedTuple):
    state: str  # finished, unfinished, issued, not called or forgotten
    content: Content | None = None


class Grid:
    def __init__(self, cast: Cast, group: Group | str | None, around: int | None) -> None:
        self.cast = cast
        named = None if group is None else cast.groups_named(group)
        focus = _focus(cast, named)
        self.group = focus.group if focus else _busiest(cast, named or cast.job.groups)
        members = self.group.members if self.group else ()
        self.seqs = {number: self._seqs(number) for number in members if number in cast.job.ranks}
        latest = max((int(seqs.max(initial=0)) for seqs, _ in self.seqs.values()), default=0)
        self.focus = around or (focus.seq + self._shift(focus.rank) if focus else None)
        causes = (finding.call for finding in cast.verdict.evidence if finding.part == "cause")
        self.is_cause = not around and focus is not None and focus in causes
        last = min(latest, max((self.focus or latest) + COLUMNS_AFTER, COLUMNS))
        self.columns = range(max(last - COLUMNS + 1, 1), last + 1)
        self.contents: dict[tuple[int, ...], Content] = {}
        self.cells = {number: self._cells(number) for number in self.seqs}
        self.rows = cast.fold(
            members,
            lambda rank: (self.cells[rank], cast.wait_kind(rank)),
            lambda rank: tuple(cell.state for cell in self.cells[rank]),
        )

    def cells_of(self, row: Row) -> list[Cell]:
        """With only what holds for all of the row."""
        distinct = {self.cells[number] for number in row.ranks if number in self.cells}
        return list(map(_common, zip(*distinct, strict=True))) or [Cell("forgotten")] * len(
            self.columns
        )

    def usual(self, column: int) -> Content | None:
        """What most members called."""
        contents = Counter(cells[column].content for cells in self.cells.values())
        return next((content for content, _ in contents.most_common() if content), None)

    def _shift(self, number: int) -> int:
        return self.cast.situation.shifts.get((number, self.group), 0) if self.group else 0

    def _seqs(self, number: int) -> tuple[NDArray[np.int64], Rows]:
        rank = self.cast.job.ranks[number]
        ids = [group_id for group_id, one in rank.memberships.items() if one.group is self.group]
        columns = rank.columns
        rows = np.flatnonzero(columns["group"] == (ids or [0])[-1])
        rows = rows[
            (ROLE_CODES[columns["op"][rows]] == 0) & (columns["state"][rows] != State.REJECTED)
        ]
        return columns["seq"][rows] + self._shift(number), rows

    def _cells(self, number: int) -> tuple[Cell, ...]:
        rank, (seqs, rows) = self.cast.job.ranks[number], self.seqs[number]
        shown = (seqs >= self.columns.start) & (seqs < self.columns.stop)
        starts = (m.first_seq for m in rank.memberships.values() if m.group is self.group)
        issued = seqs.max(initial=max(starts, default=0))
        cells = {seq: Cell("not called" if seq > issued else "forgotten") for seq in self.columns}
        wait, rows = self.cast.waiting.get(number), rows[shown]
        fields = zip(*(rank.columns[name][rows].tolist() for name in CELL_FIELDS), strict=True)
        for seq, row, key in zip(seqs[shown].tolist(), rows.tolist(), fields, strict=True):
            if key not in self.contents:
                self.contents[key] = _content(rank.call(row))
            is_open = key[-1] in (State.PENDING, State.FAILED) or (
                wait and wait.rows[number] == row
            )
            state = "finished" if key[-1] == State.FINISHED else "issued"
            cells[seq] = Cell("unfinished" if is_open else state, self.contents[key])
        return tuple(cells.values())


def _common(cells: tuple[Cell, ...]) -> Cell:
    contents = [cell.content for cell in cells if cell.content]
    fields = (set(told) for told in zip(*contents, strict=True))
    common = [told.pop() if len(told) == 1 else "various" for told in fields]
    return Cell(max(cell.state for cell in cells), Content(*common) if contents else None)


def _focus(cast: Cast, among: list[Group] | None) -> Call | None:
    """The call that the verdict traces the fault to, or else the first that it tells of."""
    findings = sorted(cast.verdict.evidence, key=lambda finding: finding.part != "cause")
    calls = [*(f.call for f in findings), *(wait.call for wait in cast.situation.waiting)]
    numbered = (c for c in calls if isinstance(c, Call) and c.group and c.seq and c.tag is None)
    return next((call for call in numbered if among is None or call.group in among), None)


def _busiest(cast: Cast, groups: list[Group]) -> Group | None:
    def merit(group: Group) -> tuple[bool, int]:
        return not cast.culprits.isdisjoint(group.members), len(group.members)

    return max(groups, key=merit, default=None)


def _content(call: Call) -> Content:
    frame, size = telling_frame(call.stack), SHARED_SIZE.get(call.op)
    return Content(
        op=call.op,
        size=f"size {getattr(call, size):,}" if size else "",
        dtype=call.dtype or "",
        root="" if call.peer is None else f"root {call.peer}",
        reduce_op=call.reduce_op or "",
        line=f"line {frame.line}" if frame else "",
    )
