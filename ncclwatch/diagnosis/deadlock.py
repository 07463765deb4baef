"""Ranks wait for each other in a cycle."""

from collections import defaultdict

from ncclwatch.diagnosis.graph import Cycle, WaitGraph
from ncclwatch.diagnosis.mismatch import SAME_CALLS
from ncclwatch.diagnosis.routine import break_of_routine
from ncclwatch.diagnosis.threads import cannot_move
from ncclwatch.diagnosis.wait import Wait
from ncclwatch.diagnosis.waiters import waiter_finding, waiter_findings
from ncclwatch.model.calls import Call
from ncclwatch.model.verdict import Verdict
from ncclwatch.model.wording import ranks_named

LONGEST_LOOP_SHOWN = 6
ADVICE = {
    "threads": "Threads reach these calls in a different order on each rank. Make the calls from"
    " one thread, and hold no lock across a call.",
    "transfers": "Each rank waits for the other end before it does its own part. Let one side"
    " receive first, or post both with batch_isend_irecv.",
    "tags": "The send and its receive have different tags. Give both the same.",
    "groups": "Make these calls in the same order on every rank, across all groups.",
}


def find_deadlock(graph: WaitGraph) -> Verdict | None:
    if not graph.cycles:
        return None
    culprits = sorted(rank for cycle in graph.cycles for rank in cycle)
    # A dump has one state for a whole batch, which may only be waiting for a rank that is missing.
    unsure = (
        w for rank in culprits for w in graph.waits_of[rank] if w.waiter.rank.source == "dump"
    )
    if any(wait.unseen and wait.lane and not wait.lane.is_collective for wait in unsure):
        return None
    binding = [waits for cycle in graph.cycles for waits in cycle.values()]
    is_certain = all(
        cannot_move(waits) and any(w.confirmed and w.certain and w.is_settled for w in waits)
        for waits in binding
    )
    stall = graph.stalled[0].as_stall()
    proven = is_certain and all(any(wait.is_for_good for wait in waits) for waits in binding)
    evidence = []
    for cycle in graph.cycles:
        alike: dict[object, list[Wait]] = defaultdict(list)
        for wait, *_ in cycle.values():
            alike[wait.lane, wait.seq, wait.holders].append(wait)
        evidence += [waiter_finding(waits, "call", name_holders=True) for waits in alike.values()]
    advice = [ADVICE[_shape([wait for waits in binding for wait in waits])]]
    if skip := break_of_routine([waits[0] for waits in binding]):
        evidence.append(skip)
        advice = [SAME_CALLS.format(who=ranks_named(skip.ranks))]
    if stall.ongoing and not proven:
        advice.append("Another thread, or a wait's own time limit, may yet break the cycle.")
    return Verdict(
        kind="deadlock",
        culprits=culprits,
        confidence="high" if proven or (is_certain and not stall.ongoing) else "medium",
        summary=f"{ranks_named(culprits)} {'wait' if stall.ongoing else 'waited'} for each other:"
        f" {_loop(graph.cycles[0])}",
        evidence=evidence + waiter_findings(graph.leading_to(culprits), culprits),
        advice=advice,
        stall=stall,
        proven=proven,
    )


def _loop(cycle: Cycle) -> str:
    """One way round, as `0 -> 1 -> 0`."""
    places: dict[int, int] = {}
    rank = next(iter(cycle))
    while rank not in places:
        places[rank] = len(places)
        rank = min(holder for wait in cycle[rank] for holder in wait.holders if holder != rank)
    loop = list(map(str, places))[places[rank] :]
    if len(loop) > LONGEST_LOOP_SHOWN:
        loop[LONGEST_LOOP_SHOWN - 2 : -1] = ["..."]
    return " -> ".join([*loop, str(rank)])


def _shape(waits: list[Wait]) -> str:
    if len({wait.thread for wait in waits}) > 1:
        return "threads"
    calls = [wait.call for wait in waits]
    transfers = {(call.op, call.tag) for call in calls if isinstance(call, Call)}
    if any(tag is None for _, tag in transfers) or not transfers:
        return "groups"
    ops, tags = map(set, zip(*transfers, strict=True))
    return "tags" if len(waits) == len(ops) == len(tags) == 2 else "transfers"
