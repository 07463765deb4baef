"""Something is wrong, and the evidence cannot say what. Say what it does show."""

from ncclwatch.diagnosis.failure_findings import failure_findings
from ncclwatch.diagnosis.failures import Failure
from ncclwatch.diagnosis.graph import WaitGraph
from ncclwatch.diagnosis.waiters import waiter_findings
from ncclwatch.model.verdict import Finding, Verdict
from ncclwatch.model.wording import agree, counted, ranks_named

COLLECT_LOGS = (
    "Give the whole output of every node, or Flight Recorder's dumps. Failing that, run again with"
    " ncclwatch.enable()."
)


def describe_unknown(graph: WaitGraph, failures: list[Failure]) -> Verdict | None:
    stall = graph.stall
    if stall is None and not failures and not graph.job.has_failed:
        return None
    evidence = failure_findings(failures)
    if stall is not None:
        evidence = waiter_findings(w for w in graph.chain if w.can_stall) + evidence
    summary, advice = (
        _explain_stall(graph) if stall else _explain_failure(evidence, graph.job.has_failed)
    )
    return Verdict("unknown", [], "low", summary, evidence, [advice], stall)


def _explain_stall(graph: WaitGraph) -> tuple[str, str]:
    waiting = counted(len({wait.rank for wait in graph.stalled}), "rank")
    if any(wait.waiter.rank.source == "log" for wait in graph.stalled):
        return f"{waiting} waited, and the log does not show for whom", COLLECT_LOGS
    if unseen := set().union(*{wait.unseen for wait in graph.unexplained}):
        return (
            f"{waiting} waited, and there is no current trace of {ranks_named(unseen)}",
            "Gather the traces of every node in one folder and analyze that. A rank with no trace"
            " at all never called ncclwatch.enable(), or died before it did.",
        )
    if graph.sinks:
        return (
            f"{waiting} waited for {ranks_named(graph.sinks)}, which may be waiting out of sight",
            "Look at the stacks of the ranks that wait in no recorded call, in the HTML report or"
            " with `ncclwatch top --stacks`.",
        )
    return (
        f"{waiting} waited in a call that no rank is missing from",
        "Run again with ncclwatch.enable() before init_process_group, and with NCCL_DEBUG=INFO.",
    )


def _explain_failure(findings: list[Finding], is_log: bool) -> tuple[str, str]:
    summary = "the job failed or was ended, with no rank stalled or singled out"
    if is_log or not findings:
        return summary, COLLECT_LOGS
    first = findings[0]
    return (
        summary,
        f"Start from the output of {ranks_named(first.ranks)}, and from the scheduler's or the"
        f" kernel's log if {agree(first.ranks, 'it', 'they')} printed nothing.",
    )
