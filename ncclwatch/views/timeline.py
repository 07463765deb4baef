"""What a timeline shows, whether it is then drawn by matplotlib or in a browser."""

from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import NDArray

from ncclwatch.model.calls import Call
from ncclwatch.model.frames import telling_frame
from ncclwatch.model.groups import Group
from ncclwatch.model.job import NS, Rank
from ncclwatch.model.ops import State
from ncclwatch.model.wording import duration
from ncclwatch.views.cast import Cast, Row, select
from ncclwatch.views.deeds import Deed, common_deed
from ncclwatch.views.framing import has_durations, is_timed, late_rows, window_of, zero_of
from ncclwatch.views.tracks import SPAN, Mark, Spans, Style, Track


class Timeline:
    def __init__(
        self, cast: Cast, ranks: Iterable[int] | int | None = None, group: Group | str | None = None
    ) -> None:
        self.cast, job = cast, cast.job
        self.groups = set(cast.groups_named(group)) if group is not None else None
        chosen = select(cast.job, ranks)
        if self.groups is not None and ranks is None:
            chosen = sorted({rank for one in self.groups for rank in one.members})
        self.is_timed, self.has_durations = is_timed(job), has_durations(job)
        self.zero, self.zero_is = zero_of(cast)
        rows = cast.fold(chosen, cast.position, cast.last_place)
        self.tracks = [self.track(row) for row in rows]
        self.window = window_of(cast, self.tracks, self.zero, self.zero_is)

    def track(self, row: Row, most_calls: int | None = None) -> Track:
        """With a limit, it has the calls nearest to the incident."""
        cast, number = self.cast, row.ranks[0]
        deed, rank = common_deed(cast, row), cast.job.ranks.get(number)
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
        columns, zero_ns = rank.columns.at(rows), int(zero * NS)
        numbers = np.arange(rows.start, rows.start + len(columns))
        start, blocked, end = (
            (columns[name] - zero_ns) / NS for name in ("issued_ns", "blocked_ns", "finished_ns")
        )
        is_over, is_blocked = columns["finished_ns"] > 0, columns["blocked_ns"] > 0
        is_open = ~is_over & (is_blocked | (columns["state"] == State.PENDING))
        unfinished = is_open | (columns["state"] == State.FAILED)
        if (wait := self.cast.waiting.get(rank.rank)) and (row := wait.rows[rank.rank]) is not None:
            unfinished |= numbers == row
        spans = np.zeros(len(columns), SPAN)
        spans["row"], spans["start"], spans["style"] = numbers, start, unfinished
        spans["end"] = np.where(is_over, end, np.where(unfinished, last_seen, start))
        spans["blocked"] = np.where(is_blocked, blocked, np.where(unfinished, start, spans["end"]))
        finding = self.cast.findings.get(rank.rank)
        call = finding.call if finding and rank.rank in self.cast.culprits else None
        if isinstance(call, Call) and self.cast.verdict.kind != "slow" and len(spans):
            same = (columns["seq"] == call.seq) & _in_groups(rank, [call.group])[rows]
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
            after = np.flatnonzero(np.isin(calls["row"][1:], late_rows(rank, finding)))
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


def _nearest(rank: Rank, zero: float, count: int | None) -> slice:
    issued_ns = rank.columns["issued_ns"]
    if count is None:
        return slice(0, len(issued_ns))
    stop = min(int(np.count_nonzero(issued_ns <= int(zero * NS))) + count // 4 + 1, len(issued_ns))
    return slice(max(stop - count, 0), max(stop, count))


def _in_groups(rank: Rank, groups: Collection[Group | None]) -> NDArray[np.bool_]:
    ids = [group_id for group_id, one in rank.memberships.items() if one.group in groups]
    return np.isin(rank.columns["group"], ids)
