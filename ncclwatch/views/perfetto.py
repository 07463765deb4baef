"""The job as Chrome trace JSON, with a process for each rank."""

import json
import math
from collections.abc import Iterator
from typing import Any

from ncclwatch.model.calls import Call, SetupCall
from ncclwatch.model.job import NS, Job, Rank
from ncclwatch.model.verdict import Verdict
from ncclwatch.views.cast import Cast, Row
from ncclwatch.views.stacks import call_site
from ncclwatch.views.terminal import printable
from ncclwatch.views.timeline import Timeline
from ncclwatch.views.tracks import Style, Track

# Perfetto gets slow to open beyond this, and a browser tab soon runs out of memory.
MOST_CALLS, FEWEST_FOR_A_RANK = 200_000, 4
TRACKS_PER_RANK = 16
# Perfetto keeps 0 for the kernel, and shows the pid, which so ends in the rank.
FIRST_PID = 10_000_000
LOOK_FIELDS = ("op", "group", "stack", "dtype", "peer", "reduce_op", "state", "thread")


class PerfettoTrace:
    """Iterate over it for the file's text. Clocks are aligned, and begin at 0.

    Attributes:
        cut: A sentence on the calls that are left out, or nothing.
    """

    def __init__(self, job: Job, verdict: Verdict) -> None:
        self.cast = Cast(job, verdict)
        self.timeline = Timeline(self.cast)
        self.limit = max(MOST_CALLS // max(len(job.ranks), 1), FEWEST_FOR_A_RANK)
        # The rows of the folded timeline keep more, and so do culprits that have one.
        self.featured = {track.row.ranks[0] for track in self.timeline.tracks}
        self.featured_limit = max(MOST_CALLS // 2 // max(len(self.featured), 1), self.limit)
        lengths = {number: len(rank.columns) for number, rank in job.ranks.items()}
        is_cut = any(length > self._limit(number) for number, length in lengths.items())
        self.cut = (
            f"It holds {self.limit:,} or more of each rank's calls, around the incident. " * is_cut
        )
        firsts = (_first_moment(rank) - self.cast.offset(n) for n, rank in job.ranks.items())
        self.origin = min(firsts, default=0.0) - self.timeline.zero
        # Where nothing tells how long a wait has lasted, it is drawn only as long as the rest.
        if self.timeline.has_durations:
            self.last_moment = math.inf
        elif self.timeline.is_timed:
            self.last_moment = 2 * (self.timeline.window.knee or 0.0) - self.timeline.window.start
        else:
            self.origin, self.last_moment = 0.0, 1.0
        self.looks: dict[tuple[Any, ...], tuple[str, str]] = {}

    def __iter__(self) -> Iterator[str]:
        verdict = self.cast.verdict
        about = {"kind": verdict.kind, "summary": verdict.summary, "culprits": verdict.culprits}
        yield f'{{"displayTimeUnit":"ms","otherData":{json.dumps(about)},"traceEvents":['
        for place, number in enumerate(self.cast.job.ranks):
            track = self.timeline.track(
                Row([number], number in self.cast.culprits), self._limit(number)
            )
            yield "," * bool(place) + "\n" + ",\n".join(self._events(track))
        yield "\n]}\n"

    def _limit(self, number: int) -> int:
        return self.featured_limit if number in self.featured else self.limit

    def _events(self, track: Track) -> Iterator[str]:
        assert track.rank is not None
        rank, is_culprit = track.rank, track.row.is_culprit
        pid = rank.rank + FIRST_PID

        def event(phase: str, name: str, thread: int = 0, **fields: object) -> str:
            ids = {"pid": pid, "tid": _tid(pid, thread)}
            return json.dumps({"ph": phase, "name": printable(name), **ids, **fields})

        title = "CULPRIT: " * is_culprit + f"rank {rank.rank}{rank.whereabouts}"
        title += " [order only; the evidence has no times]" * (not self.timeline.is_timed)
        yield event("M", "process_name", args={"name": printable(title)})
        order = rank.rank + (0 if is_culprit else self.cast.job.world_size)
        yield event("M", "process_sort_index", args={"sort_index": order})
        free_from = [0]
        yield from self._calls(track, pid, free_from)
        for thread in range(len(free_from)):
            name = "overlapping calls" if thread else "calls"
            yield event("M", "thread_name", thread + 1, args={"name": name})
        if track.gaps or track.marks:
            yield event("M", "thread_name", args={"name": "verdict and samples"})
        for start, end in track.gaps:
            began = self._micros(start)
            took = self._micros(min(end, self.timeline.window.end, self.last_moment)) - began
            yield event("X", f"CULPRIT: {track.caption}", ts=began, dur=max(took, 1), cat="verdict")
        for mark in (mark for mark in track.marks if mark.at <= self.last_moment):
            yield event(
                "i", mark.text or "no label", ts=self._micros(mark.at), s="t", cat=mark.kind
            )

    def _calls(self, track: Track, pid: int, free_from: list[int]) -> Iterator[str]:
        """Slices of one thread must nest, so a call that overlaps another goes on a further one."""
        assert track.rank is not None
        spans, columns = track.spans, track.rank.columns
        rows = spans["row"].clip(0)
        names = (*LOOK_FIELDS, "seq", "numel_in", "numel_out")
        values = [columns[n][rows].tolist() if len(columns) else rows.tolist() for n in names]
        for (row, start, _, end, style), *look, seq, sent, got in zip(
            spans.tolist(), *values, strict=True
        ):
            began = self._micros(start)
            ended = max(self._micros(min(end, self.last_moment)), began + 1)
            thread = next((n for n, at in enumerate(free_from) if at <= began), len(free_from))
            thread = min(thread, TRACKS_PER_RANK - 2)
            began = max([began, *free_from[thread : thread + 1]])
            free_from[thread : thread + 1] = [ended := max(ended, began + 1)]
            if row < 0:
                name, details = _look(track.call(row), Style(style))
            else:
                key = (*look, style, track.rank.memberships.get(look[1]))
                if key not in self.looks:
                    self.looks[key] = _look(track.call(row), Style(style))
                name, details = self.looks[key]
                details += f',"seq":{seq},"numel_in":{sent},"numel_out":{got}'
            yield (
                f'{{"ph":"X","name":{name},"pid":{pid},"tid":{_tid(pid, thread + 1)},'
                f'"ts":{began},"dur":{ended - began},"args":{{{details}}}}}'
            )

    def _micros(self, seconds: float) -> int:
        return max(round((seconds - self.origin) * 1e6), 0)


def _tid(pid: int, thread: int) -> int:
    """Unique in the file, and never equal to a pid."""
    return pid * TRACKS_PER_RANK + thread


def _look(call: Call | SetupCall, style: Style) -> tuple[str, str]:
    details: dict[str, object] = {"site": " > ".join(call_site(call.stack, 2))}
    if isinstance(call, Call):
        details |= {"group": call.group and call.group.label, "state": call.state.name.lower()}
        details |= {name: getattr(call, name) for name in ("dtype", "peer", "reduce_op", "thread")}
    name = call.op if isinstance(call, Call) else call.function
    name = {Style.UNFINISHED: f"{name} (unfinished)", Style.BLAMED: f"CULPRIT: {name}"}.get(
        style, name
    )
    told = {
        key: printable(v) if isinstance(v, str) else v
        for key, v in details.items()
        if v is not None
    }
    return json.dumps(name), json.dumps(told, separators=(",", ":"))[1:-1]


def _first_moment(rank: Rank) -> float:
    calls = (rank.columns["issued_ns"][:1] / NS).tolist()
    return float(
        min(
            [
                *calls,
                *(s.issued_at for s in rank.setup_calls[:1]),
                rank.started_at or rank.observed_at,
            ]
        )
    )
