"""Each rank's part in a verdict, and which ranks are alike enough to share a row."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from itertools import product
from typing import Literal, NamedTuple

from ncclwatch.model.calls import Call, SetupCall
from ncclwatch.model.frames import telling_frame
from ncclwatch.model.groups import Group
from ncclwatch.model.job import Job
from ncclwatch.model.verdict import Finding, Verdict, Waiting
from ncclwatch.model.wording import rank_ranges, ranks_named

MOST_ROWS, MOST_LONE_CULPRITS, LONGEST_NAME = 24, 12, 22
Status = Literal["culprit", "waiting", "stopped", "ended", "running", "recorded", "missing"]
Likeness = Callable[[int], Hashable]


class Row(NamedTuple):
    ranks: list[int]
    is_culprit: bool

    @property
    def name(self) -> str:
        if len(self.ranks) == 1:
            return ranks_named(self.ranks)
        ranges = rank_ranges(self.ranks)
        if len(ranges) > LONGEST_NAME:
            listed = ranges.partition(" and ")[0] + ","
            ranges = f"{listed[: max(listed.rfind(',', 0, LONGEST_NAME - 5), listed.find(','))]}, …"
        return f"ranks {ranges}" if len(self.ranks) < 8 else f"{len(self.ranks):,} ranks: {ranges}"


class Cast:
    def __init__(self, job: Job, verdict: Verdict) -> None:
        self.job, self.verdict, self.situation = job, verdict, verdict.situation
        self.culprits = frozenset(verdict.culprits)
        waiting = reversed(self.situation.waiting)
        self.waiting = {rank: wait for wait in waiting for rank in wait.rows}

    def offset(self, number: int) -> float:
        return self.situation.clock_offsets.get(self.job.ranks[number].host, 0.0)

    def status(self, number: int) -> Status:
        rank = self.job.ranks.get(number)
        if number in self.culprits:
            return "culprit"
        if rank is None:
            return "missing"
        if number in self.waiting:
            return "waiting"
        if rank.ending or rank.stopped:
            return "ended" if rank.ending else "stopped"
        return "running" if rank.is_live and not rank.recording_ended else "recorded"

    @cached_property
    def findings(self) -> dict[int, Finding]:
        """For each rank that has one, the finding that tells what it did."""
        parts = ("cause", "call", "culprit")
        telling = (f for part in parts for f in reversed(self.verdict.evidence) if f.part == part)
        return {rank: finding for finding in telling for rank in finding.ranks}

    def groups_named(self, wanted: Group | str) -> list[Group]:
        """A label such as `mesh_tp` stands for every group that has it."""
        groups = self.job.groups
        found = [g for g in groups if g is wanted or str(wanted) in (g.label, g.name)]
        if not found:
            labels = list(dict.fromkeys(group.label for group in groups))
            known = ", ".join(labels[:8]) + ", ..." * (len(labels) > 8)
            raise ValueError(f"there is no group {wanted!r}; the job has {known or 'none'}")
        return found

    def fold(
        self,
        ranks: Sequence[int],
        *likenesses: Likeness,
        most: int = MOST_ROWS,
        always: bool = False,
    ) -> list[Row]:
        """A row for each rank if there is room, or by the first likeness that leaves room.

        A culprit has a row of its own, and if there are too many, shares one only with culprits.
        """
        lone = self.culprits if len(self.culprits) <= min(MOST_LONE_CULPRITS, most // 2) else ()
        tried = (int,) * (len(ranks) <= most and not always) + (*likenesses, self.wait_kind)
        # Ranks that the verdict tells apart stay apart for as long as there is room.
        for by_finding, likeness in [*product((True, False), tried), (False, self.status)]:
            alike: dict[Hashable, list[int]] = defaultdict(list)
            for rank in ranks:
                own = rank if rank in lone else by_finding and (id(self.findings.get(rank)),)
                alike[own, self.status(rank), rank in self.job.ranks and likeness(rank)].append(
                    rank
                )
            if len(alike) <= most:
                break
        return [Row(ranks, ranks[0] in self.culprits) for ranks in alike.values()]

    def position(self, number: int) -> Hashable:
        """Equal for ranks that have come equally far, and stopped in the same way."""
        rank = self.job.ranks[number]
        ending = rank.ending and (rank.ending.clean, rank.ending.exception is None)
        return self.last_place(number), rank.calls_issued, ending

    def last_place(self, number: int) -> Hashable:
        columns = self.job.ranks[number].columns
        last = (columns["op"][-1], columns["stack"][-1]) if len(columns) else None
        return self.wait_kind(number), last

    def wait_kind(self, number: int) -> Hashable:
        wait = self.waiting.get(number)
        return wait and self.wait_kinds[wait]

    @cached_property
    def wait_kinds(self) -> dict[Waiting, Hashable]:
        """Equal for the same call in sibling groups, such as those of one mesh dimension."""
        return {wait: _kind(wait.call) for wait in self.situation.waiting}


def select(job: Job, ranks: Iterable[int] | int | None) -> list[int]:
    if ranks is None:
        return list(range(job.world_size))
    chosen = sorted(set(map(int, ranks if isinstance(ranks, Iterable) else [ranks])))
    if not chosen or chosen[0] < 0 or chosen[-1] >= job.world_size:
        raise ValueError(f"choose ranks from 0 to {job.world_size - 1}")
    return chosen


def _kind(call: Call | SetupCall) -> Hashable:
    if isinstance(call, SetupCall):
        return call.function
    frame = telling_frame(call.stack)
    return call.op, call.group and call.group.description, frame and frame.place
