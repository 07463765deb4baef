"""Each rank's part in a verdict, and which ranks are alike enough to share a row."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from itertools import product
from typing import Literal, NamedTuple

from ncclwatch.model.calls import Call, SetupCall, describe_call
from ncclwatch.model.frames import Frame, telling_frame
from ncclwatch.model.groups import WORLD_LABEL, Group
from ncclwatch.model.job import Job, Rank
from ncclwatch.model.verdict import Finding, Verdict, Waiting
from ncclwatch.model.wording import rank_ranges, ranks_named

MOST_ROWS, MOST_LONE_CULPRITS, LONGEST_NAME = 24, 12, 22
LONGEST_PLACE = 28
VARIOUS = {"waiting": "waiting in various calls", "called": "made various calls"}
Role = Literal["culprit", "waiting", "stopped", "ended", "running", "recorded", "missing"]
Likeness = Callable[[int], Hashable]


def tail(text: str, characters: int) -> str:
    """A line number, and what tells hosts apart, stand at the end."""
    return text if len(text) <= characters else "…" + text[1 - characters :]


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


class Deed(NamedTuple):
    what: str
    frame: Frame | None = None

    @property
    def where(self) -> str:
        return f"at {self.frame.place} {self.frame.function}" if self.frame else ""

    def __str__(self) -> str:
        return f"{self.what} {self.where}".strip()

    def lines(self, characters: int) -> list[str]:
        return [self.what, self._replace(what="").within(characters)]

    def within(self, characters: int) -> str:
        """Without the function's name, if it is too long with it."""
        if self.frame is None or len(str(self)) <= characters:
            return str(self)
        return f"{self.what} at {tail(self.frame.place, LONGEST_PLACE)}".strip()


class Cast:
    def __init__(self, job: Job, verdict: Verdict) -> None:
        self.job, self.verdict, self.situation = job, verdict, verdict.situation
        self.culprits = frozenset(verdict.culprits)
        waiting = reversed(self.situation.waiting)
        self.waiting = {rank: wait for wait in waiting for rank in wait.rows}

    def offset(self, number: int) -> float:
        return self.situation.clock_offsets.get(self.job.ranks[number].host, 0.0)

    def role(self, number: int) -> Role:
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

    def deed(self, number: int) -> Deed:
        """What the rank is blamed for, or what it is doing."""
        role, finding = self.role(number), self.findings.get(number)
        rank, wait, kind = self.job.ranks.get(number), self.waiting.get(number), self.verdict.kind
        if rank is None:
            return Deed("left no trace")
        if finding and kind == "slow" and role == "culprit":
            return Deed("slow before the call", telling_frame(finding.stack))
        if finding and finding.call and (role == "culprit" or kind == "mismatch"):
            lead = "called" if kind == "mismatch" else "waiting in"
            lead = "out of step from" if finding.part == "cause" else lead
            return self._about(lead, finding.call)
        if role == "culprit":
            frame = telling_frame(finding.stack) if finding else None
            if kind in ("crash", "device") and finding and (failure := _failure(rank, finding)):
                return Deed(failure, frame)
            if finding and finding.part == "call":
                return Deed("left after the call" if frame else "left early", frame)
            return Deed("stuck" if frame else "never arrived", frame)
        if wait and wait.began_at is None:
            return Deed("kept waiting")
        if wait:
            return self._about("waiting in", wait.call)
        if rank.ending:
            ending = rank.ending
            return Deed("finished" if ending.clean else ending.describe().partition(":")[0])
        return Deed("not waiting" if role == "recorded" else role)

    def deed_of(self, row: Row) -> Deed:
        """Only what holds for all of the row."""
        deeds = list(dict.fromkeys(map(self.deed, row.ranks)))
        first, gists = deeds[0], {tuple(deed.what.split()[:2]) for deed in deeds}
        frame = (
            first.frame if len({deed.frame and deed.frame.place for deed in deeds}) == 1 else None
        )
        if len({deed.what for deed in deeds}) == 1:
            return Deed(first.what + " at various places" * (first.frame != frame), frame)
        ops = {tuple(deed.what.split()[:3]) for deed in deeds}
        if len(ops) == 1 and self.verdict.kind != "mismatch":
            return Deed(f"{first.what} or the like", frame)
        lead = first.what.split()[0] if len({gist[0] for gist in gists}) == 1 else ""
        return Deed(VARIOUS.get(lead, "in various states"), frame)

    def _about(self, lead: str, call: Call | SetupCall) -> Deed:
        name = short_name(call)
        if self.verdict.kind == "mismatch":
            name += "".join(f" ({rest}" for rest in describe_call(call, True).split(", ", 1)[1:])
            if isinstance(call, Call) and call.input_splits and len(call.input_splits) <= 8:
                splits = f"{list(call.input_splits)} -> {list(call.output_splits or ())}"
                name = f"{short_name(call)} {splits}"
        return Deed(f"{lead} {name}", telling_frame(call.stack))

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
        for by_finding, likeness in [*product((True, False), tried), (False, self.role)]:
            alike: dict[Hashable, list[int]] = defaultdict(list)
            for rank in ranks:
                own = rank if rank in lone else by_finding and (id(self.findings.get(rank)),)
                alike[own, self.role(rank), rank in self.job.ranks and likeness(rank)].append(rank)
            if len(alike) <= most:
                break
        return [Row(ranks, ranks[0] in self.culprits) for ranks in alike.values()]

    def position(self, number: int) -> Hashable:
        """Equal for ranks that have come equally far, and stopped in the same way."""
        rank = self.job.ranks[number]
        ending = rank.ending and (rank.ending.clean, rank.ending.exception is None)
        return self.last_place(number), rank.calls_issued, ending

    def last_place(self, number: int) -> Hashable:
        records = self.job.ranks[number].columns
        last = (records["op"][-1], records["stack"][-1]) if len(records) else None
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


def short_name(call: Call | SetupCall) -> str:
    if isinstance(call, SetupCall):
        return call.function
    if call.tag is not None and call.peer is not None:
        return f"{call.op} {'to' if call.op == 'send' else 'from'} {call.peer}"
    name = f"{call.op} #{call.seq}" if call.seq else call.op
    in_subgroup = call.seq and call.group and call.group.label != WORLD_LABEL
    return f"{name} of {call.group.label}" if call.group and in_subgroup else name


def _failure(rank: Rank, finding: Finding) -> str | None:
    """The one that the finding tells of, which may have come before the rank's end."""
    if raised := next((one for one in rank.raised if one.stack == finding.stack), None):
        return f"raised {raised.exception.partition(':')[0]}"
    if rank.ending is None:
        return None
    is_elsewhere = bool(finding.stack) and not rank.ending.stack
    return rank.ending.describe().partition(":")[0] + " in or after the call" * is_elsewhere


def _kind(call: Call | SetupCall) -> Hashable:
    if isinstance(call, SetupCall):
        return call.function
    frame = telling_frame(call.stack)
    return call.op, call.group and call.group.description, frame and frame.place
