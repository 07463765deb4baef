"""Judge a job: build its wait-for graph, and ask each kind of fault in turn."""

from dataclasses import replace

from ncclwatch.diagnosis.clocks import clock_offsets
from ncclwatch.diagnosis.failures import Failure, failures_in, killed_together
from ncclwatch.diagnosis.graph import WaitGraph
from ncclwatch.diagnosis.healthy import describe_healthy
from ncclwatch.diagnosis.straggler import find_straggler
from ncclwatch.diagnosis.unknown import describe_unknown
from ncclwatch.model.job import NS, Job
from ncclwatch.model.ops import State
from ncclwatch.model.verdict import Verdict

JUST_BEFORE = 1e-3
SHORTEST_HANG_SECONDS = 2.0
UNUSUAL_WAIT_FACTOR = 3


def diagnose(job: Job) -> Verdict:
    offsets = clock_offsets(job)
    failures = failures_in(job, offsets)
    verdict = _judge_failed(job, offsets, failures) if failures else judge(WaitGraph(job, offsets))
    return replace(verdict, path=job.path, notices=job.notices)


def judge(graph: WaitGraph) -> Verdict:
    return find_straggler(graph) or describe_unknown(graph, []) or describe_healthy(graph.job)


def _judge_failed(job: Job, offsets: dict[str, float], failures: list[Failure]) -> Verdict:
    """The earliest cause wins, so look at the job as it was just before anything failed."""
    first = failures[0]
    moment = first.at - JUST_BEFORE
    # A call that ran out of its own time limit was a stall, however short the limit.
    patience = 0.9 * (first.timed_out_after or float("inf"))
    before = WaitGraph(job, offsets, moment, patience)
    if verdict := find_straggler(before):
        return verdict
    if before.stall is None and (killed := killed_together(job, failures)):
        verdict = find_straggler(WaitGraph(job, offsets, moment, _unusually_long_wait(job)))
        if verdict and killed.issuperset(verdict.culprits):
            return replace(verdict, confidence="low")
    graph = before if before.stall else WaitGraph(job, offsets)
    return describe_unknown(graph, failures) or describe_healthy(job)


def _unusually_long_wait(job: Job) -> float:
    """For a job that was killed before the threshold: a wait far beyond any that it got over."""
    longest_ns = 0
    for rank in job.ranks.values():
        finished = rank.records[rank.records["state"] == State.FINISHED]
        took_ns = finished["finished_ns"] - finished["issued_ns"]
        longest_ns = max(longest_ns, int(took_ns.max(initial=0)))
    return max(SHORTEST_HANG_SECONDS, UNUSUAL_WAIT_FACTOR * longest_ns / NS)
