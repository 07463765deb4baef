"""Every member entered the call correctly, so the fault lies below the script."""

from collections import defaultdict
from dataclasses import replace

from ncclwatch.diagnosis.alignment import counts_alike
from ncclwatch.diagnosis.by_error import known_advice
from ncclwatch.diagnosis.clocks import NEEDS_EVERYONE
from ncclwatch.diagnosis.failures import Failure, echo_findings, first_of_each_rank
from ncclwatch.diagnosis.graph import WaitGraph
from ncclwatch.diagnosis.standing import Lane, Standing
from ncclwatch.diagnosis.wait import Wait
from ncclwatch.diagnosis.waiters import waiter_finding, waiter_findings
from ncclwatch.model.calls import describe_call
from ncclwatch.model.lanes import LaneKey
from ncclwatch.model.symptoms import NETWORK
from ncclwatch.model.verdict import Verdict
from ncclwatch.model.wording import agree, ranks_named

# A rank that outlives a broken connection by this long did not break it by dying.
ALIVE_SECONDS = 0.1


def find_device(graph: WaitGraph, failures: list[Failure]) -> Verdict | None:
    """A call that needs everyone is finished on most members, and still pending on a few."""
    found: list[tuple[list[Wait], list[int]]] = []
    for (key, seq), waits in _calls_that_all_entered(graph).items():
        first, parts = waits[0], graph.scene.positions.parts[key]
        needs_everyone = NEEDS_EVERYONE[first.waiter.columns["op"][parts[first.waiter].open_rows]]
        if first.on_host or not needs_everyone[parts[first.waiter].open_seqs == seq].all():
            continue
        done = [s.rank.rank for s, lane in parts.items() if _is_seen_past(s, lane, seq)]
        stuck = [w for w in waits if w.is_settled and w.waiter.oldest_queued == w.source]
        if not stuck or len(done) < len(stuck) or len(done) + len(stuck) < len(parts):
            continue
        found.append((stuck, done))
    if not found:
        return None
    culprits = sorted({wait.rank for stuck, _ in found for wait in stuck})
    hosts = ", ".join(sorted({graph.standings[rank].rank.host for rank in culprits}))
    evidence = []
    for stuck, done in found:
        evidence.append(waiter_finding(stuck, "call"))
        evidence[-1] = replace(
            evidence[-1], text=f"{evidence[-1].text}, which has finished on {ranks_named(done)}"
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


def find_transport(graph: WaitGraph, failures: list[Failure]) -> Verdict | None:
    for (key, seq), waits in _calls_that_all_entered(graph).items():
        parts = graph.scene.positions.parts[key]
        behind = [standing for standing, lane in parts.items() if not lane.has_finished(seq)]
        if any(wait.unseen for wait in waits) or not all(_is_at(s, key, seq) for s in behind):
            continue
        texts = (failure.exception or "" for failure in failures[:1] if not failure.timed_out_after)
        explicit = any(map(NETWORK.search, texts))
        advice = "Check the network between these ranks, and run again with NCCL_DEBUG=INFO."
        if not explicit and not waits[0].on_host:
            advice += " A GPU that hangs in an earlier kernel looks the same."
        if waits[0].waiter.rank.source != "trace":
            advice += " So do differing roots or splits, which only ncclwatch's own traces show."
        return Verdict(
            kind="transport",
            culprits=[],
            confidence="high" if explicit else "medium",
            summary=f"all members entered {describe_call(waits[0].call).partition(' (')[0]} alike,"
            f" and it {'failed' if failures else 'hangs'}",
            evidence=waiter_findings([] if explicit else [*waits, *graph.chain])
            + echo_findings(failures),
            advice=[*known_advice("transport", graph.job, failures), advice],
            stall=graph.stall,
        )
    return None


def find_broken_connection(graph: WaitGraph, failures: list[Failure]) -> Verdict | None:
    """A call lost a connection while every rank was alive."""
    if not failures or not failures[0].call or failures[0].timed_out_after:
        return None
    ends = (failure for failure in first_of_each_rank(failures).values() if not failure.echo)
    if graph.job.missing_ranks or any(end.at < failures[0].at + ALIVE_SECONDS for end in ends):
        return None
    return find_transport(graph, failures)


def _calls_that_all_entered(graph: WaitGraph) -> dict[tuple[LaneKey, int], list[Wait]]:
    calls: dict[tuple[LaneKey, int], list[Wait]] = defaultdict(list)
    for wait in graph.unexplained:
        if wait.lane and wait.confirmed and wait.lane.members:
            calls[wait.lane, wait.seq].append(wait)
    parts = graph.scene.positions.parts
    # Where the numbers were only guessed to line up, the calls were not compared.
    return {call: waits for call, waits in calls.items() if counts_alike(call[0], parts[call[0]])}


def _is_seen_past(standing: Standing, lane: Lane, seq: int) -> bool:
    """A call that the ring has lost may be unfinished, unless a later one is over."""
    finished = standing.columns["seq"][lane.rows[standing.over[lane.rows]]]
    return int(finished.max(initial=lane.membership.finished_seq)) >= seq


def _is_at(standing: Standing, key: LaneKey, seq: int) -> bool:
    """Whether the call is the rank's oldest unfinished one, as far as can be told."""
    lane = standing.lanes[key]
    rows = lane.open_rows[lane.open_seqs == seq]
    if standing.dead or not len(rows):
        return False
    return lane.on_host or (standing.oldest_queued == rows[0] and standing.is_clear_up_to(rows[0]))
