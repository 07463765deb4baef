"""Decide when a rank's silence is evidence. Most often it only means that the log is partial."""

from collections.abc import Collection
from itertools import groupby

from ncclwatch.sources.logs.facts import Attempt

SMALLEST_NODE = 4


def ranks_in_view(attempt: Attempt, spoke: Collection[int]) -> set[int]:
    """Those whose output is known to be in the log."""
    bases = attempt.bases or ({0} if len(attempt.killed_pids) > max(spoke, default=0) else ())
    on_a_node = len(attempt.killed_pids) // max(len(bases), 1)
    return {*spoke, *(base + local for base in bases for local in range(on_a_node))}


def telling_silence(
    members: Collection[int], heard: Collection[int], in_view: set[int]
) -> set[int]:
    """The members that would have reported a timeout if they had been waiting.

    A launcher can kill waiters before they report, and a paste can leave them out, so a silent
    half or more says nothing. Nor does a run of ranks that may be another node.
    """
    silent = sorted(set(members).difference(heard))
    waiting = len(members) - len(silent)
    is_pair = len(members) == 2 and in_view.issuperset(silent)
    if len(silent) >= waiting and not (is_pair and waiting):
        return set()
    unheard_of = (rank for rank in silent if rank not in in_view)
    runs = groupby(enumerate(unheard_of), lambda item: item[1] - item[0])
    return set() if any(len(list(run)) >= SMALLEST_NODE for _, run in runs) else set(silent)
