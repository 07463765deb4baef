"""A rank that skips a call in one group walks into the next group's, and so closes a cycle."""

import numpy as np

from ncclwatch.diagnosis.wait import Wait
from ncclwatch.diagnosis.waiters import call_finding
from ncclwatch.model.verdict import Finding

FEWEST_REPEATS = 2


def break_of_routine(waits: list[Wait]) -> Finding | None:
    """The one rank of a cycle that left out the call which it had always made at this point."""
    found = {wait.rank: finding for wait in waits if (finding := _left_out(wait))}
    return next(iter(found.values())) if len(found) == 1 else None


def _left_out(wait: Wait) -> Finding | None:
    if not isinstance(wait.entry, int) or not wait.entry:
        return None
    sites = wait.waiter.columns["stack"][: wait.entry + 1]
    followers = np.flatnonzero(sites[:-2] == sites[-2]) + 1
    is_routine = len(followers) >= FEWEST_REPEATS and len(set(sites[followers])) == 1
    # A call that it has never made before may only be the end of a loop.
    if not is_routine or sites[followers[0]] == sites[-1] or sites[-1] not in sites[:-1]:
        return None
    lead = f"First divergence: rank {wait.rank} skipped its usual next call, made last as"
    return call_finding("cause", lead, [wait.rank], wait.waiter, int(followers[-1]))
