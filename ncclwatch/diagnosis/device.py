"""A rank's GPU stopped confirming work that its peers have finished."""

from dataclasses import replace

from ncclwatch.diagnosis.by_error import known_advice
from ncclwatch.diagnosis.failures import Failure
from ncclwatch.diagnosis.graph import WaitGraph
from ncclwatch.diagnosis.standing import Lane, Standing
from ncclwatch.diagnosis.wait import Wait
from ncclwatch.diagnosis.waiters import waiter_finding, waiter_findings
from ncclwatch.model.lanes import NEEDS_EVERYONE
from ncclwatch.model.verdict import Verdict
from ncclwatch.model.wording import agree, ranks_named


def find_device(graph: WaitGraph, failures: list[Failure]) -> Verdict | None:
    """A call that needs everyone is finished on most members, and still pending on a few."""
    found: list[tuple[list[Wait], list[int]]] = []
    for (key, seq), waits in graph.calls_that_all_entered().items():
        waiter, parts = waits[0].waiter, graph.scene.positions.parts[key]
        rows = parts[waiter].open_rows[parts[waiter].open_seqs == seq]
        if waits[0].on_host or not NEEDS_EVERYONE[waiter.columns["op"][rows]].all():
            continue
        done = [s.rank.rank for s, lane in parts.items() if _is_seen_past(s, lane, seq)]
        stuck = [w for w in waits if w.is_settled and w.waiter.oldest_queued == w.entry]
        if not stuck or len(done) < len(stuck) or len(done) + len(stuck) < len(parts):
            continue
        found.append((stuck, done))
    if not found:
        return None
    culprits = sorted({wait.rank for stuck, _ in found for wait in stuck})
    hosts = ", ".join(sorted({graph.standings[rank].rank.host for rank in culprits}))
    evidence = []
    for stuck, done in found:
        call = waiter_finding(stuck, "call")
        evidence.append(
            replace(call, text=f"{call.text}, which has finished on {ranks_named(done)}")
        )
    of_culprits = [failure for failure in failures if failure.rank in culprits]
    advice = known_advice("device", graph.job, of_culprits or failures)
    advice.append(f"Check `nvidia-smi -q` and `dmesg` for Xid errors on {hosts or 'the host'}.")
    return Verdict(
        kind="device",
        culprits=culprits,
        confidence="medium",
        summary=f"the {agree(culprits, 'GPU', 'GPUs')} of {ranks_named(culprits)} stopped"
        " confirming work",
        evidence=evidence + waiter_findings(graph.leading_to(culprits), culprits),
        advice=advice,
        stall=graph.stall,
    )


def _is_seen_past(standing: Standing, lane: Lane, seq: int) -> bool:
    """A call that the ring has lost may be unfinished, unless a later one is over."""
    finished = standing.columns["seq"][lane.rows[standing.over[lane.rows]]]
    return int(finished.max(initial=lane.membership.finished_seq)) >= seq
