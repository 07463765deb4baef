"""In a few words, what a rank is blamed for or is doing."""

from typing import NamedTuple

from ncclwatch.model.calls import Call, SetupCall, describe_call
from ncclwatch.model.frames import Frame, telling_frame
from ncclwatch.model.groups import WORLD_LABEL
from ncclwatch.model.job import Rank
from ncclwatch.model.verdict import Finding
from ncclwatch.views.cast import Cast, Row

LONGEST_PLACE = 28
VARIOUS = {"waiting": "waiting in various calls", "called": "made various calls"}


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


def deed_of(cast: Cast, number: int) -> Deed:
    """What the rank is blamed for, or what it is doing."""
    status, finding = cast.status(number), cast.findings.get(number)
    rank, wait, kind = cast.job.ranks.get(number), cast.waiting.get(number), cast.verdict.kind
    if rank is None:
        return Deed("left no trace")
    if finding and kind == "slow" and status == "culprit":
        return Deed("slow before the call", telling_frame(finding.stack))
    if finding and finding.call and (status == "culprit" or kind == "mismatch"):
        lead = "called" if kind == "mismatch" else "waiting in"
        lead = "out of step from" if finding.part == "cause" else lead
        return _about(cast, lead, finding.call)
    if status == "culprit":
        frame = telling_frame(finding.stack) if finding else None
        if kind in ("crash", "device") and finding and (failure := _failure(rank, finding)):
            return Deed(failure, frame)
        if finding and finding.part == "call":
            return Deed("left after the call" if frame else "left early", frame)
        return Deed("stuck" if frame else "never arrived", frame)
    if wait and wait.began_at is None:
        return Deed("kept waiting")
    if wait:
        return _about(cast, "waiting in", wait.call)
    if rank.ending:
        ending = rank.ending
        return Deed("finished" if ending.clean else ending.describe().partition(":")[0])
    return Deed("not waiting" if status == "recorded" else status)


def common_deed(cast: Cast, row: Row) -> Deed:
    """Only what holds for all of the row."""
    deeds = list(dict.fromkeys(deed_of(cast, rank) for rank in row.ranks))
    first, gists = deeds[0], {tuple(deed.what.split()[:2]) for deed in deeds}
    frame = first.frame if len({deed.frame and deed.frame.place for deed in deeds}) == 1 else None
    if len({deed.what for deed in deeds}) == 1:
        return Deed(first.what + " at various places" * (first.frame != frame), frame)
    ops = {tuple(deed.what.split()[:3]) for deed in deeds}
    if len(ops) == 1 and cast.verdict.kind != "mismatch":
        return Deed(f"{first.what} or the like", frame)
    lead = first.what.split()[0] if len({gist[0] for gist in gists}) == 1 else ""
    return Deed(VARIOUS.get(lead, "in various states"), frame)


def _about(cast: Cast, lead: str, call: Call | SetupCall) -> Deed:
    name = short_name(call)
    if cast.verdict.kind == "mismatch":
        name += "".join(f" ({rest}" for rest in describe_call(call, True).split(", ", 1)[1:])
        if isinstance(call, Call) and call.input_splits and len(call.input_splits) <= 8:
            splits = f"{list(call.input_splits)} -> {list(call.output_splits or ())}"
            name = f"{short_name(call)} {splits}"
    return Deed(f"{lead} {name}", telling_frame(call.stack))


def tail(text: str, characters: int) -> str:
    """A line number, and what tells hosts apart, stand at the end."""
    return text if len(text) <= characters else "…" + text[1 - characters :]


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
