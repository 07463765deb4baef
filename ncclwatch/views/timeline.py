"""What a timeline shows, whether it is then drawn by matplotlib or in a browser."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncclwatch.model.calls import Call, SetupCall
from ncclwatch.model.frames import telling_frame
from ncclwatch.model.groups import Group
from ncclwatch.model.job import NS, Rank
from ncclwatch.model.lanes import Rows
from ncclwatch.model.ops import State
from ncclwatch.model.verdict import Finding
from ncclwatch.model.wording import duration
from ncclwatch.views.cast import Cast, Deed, Row, select

CALLS_IN_FRAME, FEWEST_IN_FRAME, FURTHEST_CAUSE = 12, 3, 120
# Of the width, for a wait that would otherwise squeeze the steps before it.
WAIT_SHARE = 0.5
SHORTEST_FRAME = 1e-3
ENDS = ("issued_ns", "finished_ns")
LAST_CALL, LATE_CALL, UNEQUAL_CALLS = "the last call", "the last late call", "the calls that differ"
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


class Frame(NamedTuple):
    start: float
    end: float
    knee: float | None = None  # from here on, time is compressed

    @property
    def compression(self) -> float:
        if self.knee is None:
            return 1.0
        return (self.end - self.knee) / (self.knee - self.start) * (1 - WAIT_SHARE) / WAIT_SHARE


class Timeline:
    def __init__(
        self, cast: Cast, ranks: Iterable[int] | int | None = None, group: Group | str | None = None
    ) -> None:
        self.cast, job = cast, cast.job
        self.groups = set(cast.groups_named(group)) if group is not None else None
        chosen = select(cast.job, ranks)
        if self.groups is not None and ranks is None:
            chosen = sorted({rank for one in self.groups for rank in one.members})
        self.is_timed = any(rank.source in ("trace", "dump") for rank in job.ranks.values())
        self.has_durations = any(rank.source in ("trace", "log") for rank in job.ranks.values())
        self.zero, self.zero_is = self._zero()
        rows = cast.fold(chosen, cast.position, cast.last_place)
        self.tracks = [self.track(row) for row in rows]
        self.frame = self._frame()

    def _zero(self) -> tuple[float, str]:
        cast = self.cast
        if began := [w.began_at for w in cast.situation.waiting if w.began_at is not None]:
            return min(began), "the start of the wait"
        calls = (f.call for f in cast.verdict.evidence if isinstance(f.call, Call))
        if cast.verdict.kind == "mismatch" and (call := next(calls, None)):
            return call.issued_at - cast.offset(call.rank), UNEQUAL_CALLS
        for number in sorted(cast.culprits)[:1] if cast.verdict.kind == "slow" else ():
            rank = cast.job.ranks[number]
            for row in _late_rows(rank, cast.findings[number])[-1:]:
                return rank.columns["issued_ns"][row] / NS - cast.offset(number), LATE_CALL
        failed = (n for n in cast.culprits if n in cast.job.ranks)
        ends = [e.at - cast.offset(n) for n in failed if (e := cast.job.ranks[n].ending)]
        if ends and cast.verdict.kind != "slow":
            return min(ends), "the failure"
        latest = (_last_call_at(rank) - cast.offset(n) for n, rank in cast.job.ranks.items())
        return max(latest, default=0.0), LAST_CALL

    def track(self, row: Row, most_calls: int | None = None) -> Track:
        """With a limit, it has the calls nearest to the incident."""
        cast, number = self.cast, row.ranks[0]
        deed, rank = cast.deed_of(row), cast.job.ranks.get(number)
        if rank is None:
            return Track(row, None, np.zeros(0, SPAN), (0.0, 0.0), [], [], deed)
        zero = self.zero + cast.offset(number)
        last_seen = ((rank.ending and rank.ending.died_at) or rank.observed_at) - zero
        spans = self._spans(rank, _nearest(rank, zero, most_calls), zero, last_seen)
        wait = cast.waiting.get(number)
        is_blocked = wait is not None and wait.began_at is not None
        if wait and is_blocked and self.has_durations:
            own = spans[spans["style"] > 0]
            seconds = min(wait.seconds, (own["end"] - own["start"]).max(initial=0) or np.inf)
            lasting = f"waiting {duration(seconds)} in" if seconds >= 1 else "waiting in"
            deed = deed._replace(what=deed.what.replace("waiting in", lasting))
        told = finding.call if (finding := cast.findings.get(number)) else None
        has_moved_on = wait and isinstance(told, Call) and getattr(wait.call, "seq", 0) != told.seq
        caption = deed if row.is_culprit or (is_blocked and not has_moved_on) else None
        born = spans["start"].min() if len(spans) else rank.started_at - zero
        has_failed = rank.ending and not rank.ending.clean
        alive = born, rank.ending.at - zero if rank.ending and has_failed else last_seen
        gaps = self._gaps(rank, spans, alive[0]) if row.is_culprit else []
        return Track(row, rank, spans, alive, gaps, self._marks(rank, zero, most_calls), caption)

    def _spans(self, rank: Rank, rows: slice, zero: float, last_seen: float) -> Spans:
        records, zero_ns = rank.columns.at(rows), int(zero * NS)
        numbers = np.arange(rows.start, rows.start + len(records))
        start, blocked, end = (
            (records[name] - zero_ns) / NS for name in ("issued_ns", "blocked_ns", "finished_ns")
        )
        is_over, is_blocked = records["finished_ns"] > 0, records["blocked_ns"] > 0
        is_open = ~is_over & (is_blocked | (records["state"] == State.PENDING))
        unfinished = is_open | (records["state"] == State.FAILED)
        if (wait := self.cast.waiting.get(rank.rank)) and (row := wait.rows[rank.rank]) is not None:
            unfinished |= numbers == row
        spans = np.zeros(len(records), SPAN)
        spans["row"], spans["start"], spans["style"] = numbers, start, unfinished
        spans["end"] = np.where(is_over, end, np.where(unfinished, last_seen, start))
        spans["blocked"] = np.where(is_blocked, blocked, np.where(unfinished, start, spans["end"]))
        finding = self.cast.findings.get(rank.rank)
        call = finding.call if finding and rank.rank in self.cast.culprits else None
        if isinstance(call, Call) and self.cast.verdict.kind != "slow" and len(spans):
            same = (records["seq"] == call.seq) & _in_groups(rank, [call.group])[rows]
            spans["style"][np.flatnonzero(same if same.any() else unfinished)[-1:]] = Style.BLAMED
        if self.groups is not None:
            spans = spans[_in_groups(rank, self.groups)[rows]]
        setups = []
        for place, setup in enumerate(rank.setup_calls if self.groups is None else ()):
            began, ended = setup.issued_at - zero, (setup.finished_at or last_seen + zero) - zero
            style = Style(bool(setup.error or not setup.finished_at))
            setups.append((-1 - place, began, began, ended, style))
        spans = np.concatenate([np.array(setups, SPAN), spans]) if setups else spans
        if rank.rank in self.cast.culprits and Style.BLAMED not in spans["style"]:
            spans["style"][spans["style"] == Style.UNFINISHED] = Style.BLAMED
        return spans[spans["start"].argsort(kind="stable")]

    def _gaps(self, rank: Rank, spans: Spans, born: float) -> list[tuple[float, float]]:
        finding = self.cast.findings.get(rank.rank)
        if self.cast.verdict.kind == "slow" and finding:
            calls = spans[spans["row"] >= 0]
            after = np.flatnonzero(np.isin(calls["row"][1:], _late_rows(rank, finding)))
            return list(zip(calls["end"][after], calls["start"][after + 1], strict=True))
        if Style.BLAMED in spans["style"]:
            return []
        # It may go on with other work after the wait has begun, and it may arrive in the end.
        waits = (w for w in self.cast.situation.waiting if rank.rank in w.holders)
        until = max((w.began_at + w.seconds - self.zero for w in waits if w.began_at), default=0)
        before, after = spans[spans["start"] <= until], spans["start"][spans["start"] > until]
        ends = before["end"][(before["style"] == Style.FINISHED) & (before["end"] <= until)]
        began = max([born, *before["start"][-1:], ends.max(initial=born)])
        return [(float(began), float(after.min(initial=np.inf)))]

    def _marks(self, rank: Rank, zero: float, most_calls: int | None) -> list[Mark]:
        marks = []
        for sample in rank.samples:
            seen = Deed("stack sample", telling_frame(sample.main_stack))
            marks.append(Mark(sample.at - zero, "sample", str(seen)))
        changes = sorted(rank.label_changes)[-(most_calls // 4 + 1) if most_calls else 0 :]
        for at, labels in map(rank.label_changes.__getitem__, changes):
            text = ", ".join(f"{name}={value}" for name, value in labels.items())
            marks += [Mark(at - zero, "label", text)] * bool(labels)
        for finding in self.cast.verdict.evidence:
            if finding.part == "cause" and isinstance(finding.call, Call):
                at = finding.call.issued_at - self.cast.offset(finding.call.rank) - self.zero
                marks += [Mark(at, "cause", finding.text)] * (rank.rank in finding.ranks)
        if rank.ending and not rank.ending.clean:
            marks.append(Mark(rank.ending.at - zero, "end", rank.ending.describe()))
        return sorted(marks)

    def _frame(self) -> Frame:
        """The last steps before the incident, and the wait that followed."""
        tracks = [track for track in self.tracks if len(track.spans)]
        starts = [track.spans["start"][track.spans["row"] >= 0] for track in tracks]
        lead = max(float(np.median([_lead(-own[::-1]) for own in starts] or [0])), SHORTEST_FRAME)
        for track in tracks:
            for mark in track.marks:
                is_near = np.count_nonzero(track.spans["start"] > mark.at) <= FURTHEST_CAUSE
                lead = max(lead, -1.1 * mark.at) if mark.kind == "cause" and is_near else lead
        if self.zero_is in (LAST_CALL, LATE_CALL):
            return Frame(-lead, 0.03 * lead)
        if self.zero_is == UNEQUAL_CALLS:
            return Frame(-lead, max(lead / 2, *map(_lead, starts)))
        waits = self.cast.situation.waiting
        end = max((w.began_at + w.seconds - self.zero for w in waits if w.began_at), default=0.0)
        has_steps = self.is_timed and any((own < 0).any() for own in starts)
        if end > 0 and not has_steps and (self.has_durations or not self.is_timed):
            return Frame(-0.04 * end, end)  # there are no earlier steps to make room for
        unfinished = (track.spans["start"][track.spans["style"] > 0] for track in tracks)
        arrived = max((float(own[0]) for own in unfinished if len(own)), default=0.0)
        knee = max(0.12 * lead, 1.1 * arrived if arrived < max(2 * lead, end / 100) else 0.0)
        lead = max(lead, knee / 4)
        return (
            Frame(-lead, end, knee) if end > 2 * knee + 1.5 * lead else Frame(-lead, max(end, knee))
        )


def _late_rows(rank: Rank, finding: Finding) -> Rows:
    """A slow rank's calls at the finding's site, less any that it was clearly sooner to reach."""
    records = rank.columns
    sites = [site for site, stack in rank.stacks.items() if stack == finding.stack]
    rows = np.flatnonzero(np.isin(records["stack"][1:], sites)) + 1
    took = records["issued_ns"][rows] - np.maximum(*(records[n][rows - 1] for n in ENDS))
    low, high = np.quantile(took, (0.1, 0.9)) if len(rows) else (0, 0)
    return rows[took > (low + high) / 2] if high > 1.2 * low else rows


def _nearest(rank: Rank, zero: float, count: int | None) -> slice:
    issued_ns = rank.columns["issued_ns"]
    if count is None:
        return slice(0, len(issued_ns))
    stop = min(int(np.count_nonzero(issued_ns <= int(zero * NS))) + count // 4 + 1, len(issued_ns))
    return slice(max(stop - count, 0), max(stop, count))


def _lead(distances: NDArray[np.float64]) -> float:
    """How far from zero its next few calls reach, less any pause that would dwarf them."""
    ages = distances[distances > 0][:CALLS_IN_FRAME]
    dwarfing = np.flatnonzero(ages[FEWEST_IN_FRAME:] > 10 * ages[FEWEST_IN_FRAME - 1 : -1])
    kept = ages[: FEWEST_IN_FRAME + dwarfing[0]] if len(dwarfing) else ages
    return 1.05 * float(kept[-1]) if len(kept) else 0.0


def _last_call_at(rank: Rank) -> float:
    latest_ns = max(rank.columns[name].max(initial=0) for name in ENDS)
    return float(latest_ns / NS or rank.observed_at)


def _in_groups(rank: Rank, groups: Collection[Group | None]) -> NDArray[np.bool_]:
    ids = [group_id for group_id, one in rank.memberships.items() if one.group in groups]
    return np.isin(rank.columns["group"], ids)
