"""When to read the rings in full, and when to sample. Between those, only pulses are read."""

import math
from typing import NamedTuple

from ncclwatch.model.job import NS
from ncclwatch.model.thresholds import stall_threshold
from ncclwatch.trace.header import Pulse

SHARES_OF_TIMEOUT = (0.5, 0.9)


class Spell(NamedTuple):
    began_at: float
    timeout: float | None

    def sampling_times(self) -> list[float]:
        """As soon as it is noticed, and again as its timeout approaches."""
        shares = SHARES_OF_TIMEOUT if self.timeout else ()
        return [self.began_at, *(self.began_at + s * (self.timeout or 0) for s in shares)]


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
