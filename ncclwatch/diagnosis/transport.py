"""Every member entered the call correctly, and it still hung or failed."""

from ncclwatch.diagnosis.by_error import known_advice
from ncclwatch.diagnosis.failure_findings import echo_findings
from ncclwatch.diagnosis.failures import Failure, first_of_each_rank
from ncclwatch.diagnosis.graph import WaitGraph
from ncclwatch.diagnosis.standing import Standing
from ncclwatch.diagnosis.waiters import waiter_findings
from ncclwatch.model.calls import describe_call
from ncclwatch.model.lanes import LaneKey
from ncclwatch.model.symptoms import NETWORK
from ncclwatch.model.verdict import Verdict

# A rank that outlives a broken connection by this long did not break it by dying.
ALIVE_SECONDS = 0.1


def find_transport(graph: WaitGraph, failures: list[Failure]) -> Verdict | None:
    for (key, seq), waits in graph.calls_that_all_entered().items():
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


def _is_at(standing: Standing, key: LaneKey, seq: int) -> bool:
    """Whether the call is the rank's oldest unfinished one, as far as can be told."""
    lane = standing.lanes[key]
    rows = lane.open_rows[lane.open_seqs == seq]
    if standing.dead or not len(rows):
        return False
    return lane.on_host or (standing.oldest_queued == rows[0] and standing.is_clear_up_to(rows[0]))
