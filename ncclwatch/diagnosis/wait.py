"""One edge of the wait-for graph."""

from dataclasses import dataclass

from ncclwatch.diagnosis.standing import Standing
from ncclwatch.model.calls import Call, SetupCall
from ncclwatch.model.lanes import LaneKey
from ncclwatch.model.ops import Awaited
from ncclwatch.model.process import MAIN_THREAD
from ncclwatch.model.thresholds import PROOF_SECONDS
from ncclwatch.model.verdict import Stall

NOBODY: frozenset[int] = frozenset()


@dataclass(eq=False)
class Wait:
    """A rank's unfinished call, and the ranks that keep it from finishing.

    Waits in the same call share their sets, so that the graph stays linear in size.
    """

    waiter: Standing
    entry: int | SetupCall  # a row of the waiter's records, or a call that makes a group
    lane: LaneKey | None
    since: float
    timeout: float | None
    threshold: float
    holders: frozenset[int] = NOBODY  # empty when no rank explains the wait
    unseen: frozenset[int] = NOBODY  # members that left no usable evidence
    seq: int = 0
    confirmed: bool = True  # seen to be unfinished, not merely inferred from positions
    soft: bool = False  # the waiter may well be doing something else
    certain: bool = True  # False if the waiter's later calls may not need this one to finish

    @property
    def rank(self) -> int:
        return self.waiter.rank.rank

    @property
    def seconds(self) -> float:
        return self.waiter.at - self.since

    @property
    def can_stall(self) -> bool:
        """An unconfirmed call that nobody is known to hold up only casts doubt on its rank."""
        return self.confirmed or bool(self.holders)

    @property
    def call(self) -> Call | SetupCall:
        return self.waiter.rank.call(self.entry) if isinstance(self.entry, int) else self.entry

    @property
    def site(self) -> object:
        """Equal for the same kind of call from the same place, on any rank."""
        if isinstance(self.entry, int):
            return tuple(self.waiter.columns[name].item(self.entry) for name in ("op", "stack"))
        return self.entry.function, self.entry.members, self.entry.stack

    @property
    def on_host(self) -> bool:
        return self.lane is None or self.waiter.lanes[self.lane].on_host

    @property
    def thread(self) -> str:
        return self.waiter.thread_of(self.entry) if isinstance(self.entry, int) else MAIN_THREAD

    @property
    def is_listening(self) -> bool:
        """A background thread may sit in a receive for as long as the job runs."""
        receiving = self.lane is not None and self.lane.destination == self.rank
        return receiving and self.thread != MAIN_THREAD

    @property
    def is_settled(self) -> bool:
        return self.seconds >= PROOF_SECONDS

    @property
    def is_for_good(self) -> bool:
        """Whether it lasts, with no time limit of the caller's own to end it."""
        how = self.waiter.columns["awaited"][self.entry] if isinstance(self.entry, int) else None
        return self.is_settled and self.as_stall().ongoing and how != Awaited.FOR_A_WHILE

    def is_overdue(self, patience: float) -> bool:
        return self.seconds >= min(self.threshold, patience)

    def as_stall(self) -> Stall:
        rank = self.waiter.rank
        is_now = self.waiter.is_past(rank.observed_at) and rank.was_seen_running
        ongoing = is_now and not self.waiter.dead
        return Stall(self.since + self.waiter.offset, self.seconds, self.timeout, ongoing)
