"""When to read the rings in full, and when to sample. Between those, only pulses are read."""

import math
from typing import NamedTuple

from ncclwatch.model.job import NS
from ncclwatch.model.thresholds import stall_threshold
from ncclwatch.trace.header import Pulse

SHARES_OF_TIMEOUT = (0.5, 0.9)
QUIET_SECONDS = 1.25
LEAST_SECONDS_BETWEEN_CHECKUPS = 5.0
SHARE_OF_A_CORE = 0.002


class Spell(NamedTuple):
    began_at: float
    timeout: float | None

    def sampling_times(self) -> list[float]:
        """As soon as it is noticed, and again as its timeout approaches."""
        shares = SHARES_OF_TIMEOUT if self.timeout else ()
        return [self.began_at, *(self.began_at + s * (self.timeout or 0) for s in shares)]


class Checkups:
    """Looks ahead of the threshold: when the node blocks, and now and then while it runs."""

    def __init__(self) -> None:
        self.activity: list[tuple[int, int]] = []
        self.changed_at = 0.0
        self.cost = 0.0  # CPU seconds of the last look
        self.most_ranks = 0

    def follow(self, pulses: list[Pulse], now: float) -> None:
        activity = [(pulse.active_ns, pulse.oldest_open_ns) for pulse in pulses]
        if activity != self.activity:
            self.activity, self.changed_at = activity, now
        self.most_ranks = max(self.most_ranks, len(pulses))

    def due_at(self, looked_at: float) -> float:
        quiet_at = self.changed_at + QUIET_SECONDS
        if looked_at >= quiet_at:
            return math.inf
        routine_at = looked_at + max(LEAST_SECONDS_BETWEEN_CHECKUPS, self.cost / SHARE_OF_A_CORE)
        blocked = any(opened for _, opened in self.activity) or len(self.activity) < self.most_ranks
        return min(routine_at, quiet_at) if blocked else routine_at


def idle_spell(pulses: list[Pulse], stall_seconds: float, now: float) -> Spell | None:
    """The latest idleness to pass the threshold.

    A straggler is in no call, and on its own node there may be nobody who waits for it.
    """
    spells = [
        Spell(pulse.active_ns / NS, pulse.shortest_timeout)
        for pulse in pulses
        if pulse.shortest_timeout
        and now - pulse.active_ns / NS >= stall_threshold(pulse.shortest_timeout, stall_seconds)
    ]
    return max(spells, default=None)


def earliest_stall(pulses: list[Pulse], stall_seconds: float, not_before: float) -> float:
    """The soonest that a wait which began after `not_before` could pass its threshold."""
    return min(
        (
            max(min(pulse.active_ns, pulse.oldest_open_ns or pulse.active_ns) / NS, not_before)
            + stall_threshold(pulse.shortest_timeout, stall_seconds)
            for pulse in pulses
        ),
        default=math.inf,
    )
