"""One edge of the wait-for graph."""

from dataclasses import dataclass

from ncclwatch.diagnosis.standing import LaneKey, Standing
from ncclwatch.model.calls import Call, SetupCall

NOBODY: frozenset[int] = frozenset()


@dataclass(eq=False)
class Wait:
    """A rank's unfinished call, and the ranks that keep it from finishing.

    Waits in the same call share their sets, so that the graph stays linear in size.
    """

    waiter: Standing
    source: int | SetupCall  # a row of the waiter's records, or a call that makes a group
    lane: LaneKey | None
    since: float
    timeout: float | None
    threshold: float
    holders: frozenset[int] = NOBODY  # empty when no rank explains the wait
    unseen: frozenset[int] = NOBODY  # members that left no usable evidence
    seq: int = 0
    confirmed: bool = True  # seen to be unfinished, not merely inferred from positions
    soft: bool = False  # the waiter may well be doing something else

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
        return self.waiter.rank.call(self.source) if isinstance(self.source, int) else self.source
