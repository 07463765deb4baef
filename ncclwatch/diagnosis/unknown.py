"""Something is wrong, and the evidence singles out no straggler. Say what it does show."""

import re
from collections import defaultdict

from ncclwatch.diagnosis.failures import Failure
from ncclwatch.diagnosis.graph import WaitGraph
from ncclwatch.diagnosis.straggler import departed_sinks
from ncclwatch.diagnosis.waiters import waiter_findings
from ncclwatch.model.verdict import Finding, Verdict
from ncclwatch.model.wording import agree, counted, ranks_named, sentence


def describe_unknown(graph: WaitGraph, failures: list[Failure]) -> Verdict | None:
    stall = graph.stall
    if stall is None and not failures:
        return None
    evidence = _failure_findings(failures)
    if stall is not None:
        evidence = waiter_findings(w for w in graph.chain if w.can_stall) + evidence
    summary, advice = _explain_stall(graph) if stall else _explain_failure(evidence[0])
    return Verdict("unknown", [], "low", summary, evidence, [advice], stall)


def _explain_stall(graph: WaitGraph) -> tuple[str, str]:
    waiting = counted(len({wait.rank for wait in graph.stalled}), "rank")
    if departed := departed_sinks(graph):
        return (
            f"{waiting} waited for {ranks_named(departed)}, which had ended or begun teardown",
            f"Find out why {ranks_named(departed)} left early: an error, or less data to process.",
        )
    if unseen := set().union(*{wait.unseen for wait in graph.unexplained}):
        return (
            f"{waiting} waited, and there is no current trace of {ranks_named(unseen)}",
            "Gather the traces of every node in one folder and analyze that. A rank with no trace"
            " at all never called ncclwatch.enable(), or died before it did.",
        )
    if graph.cycles:
        return (
            f"{ranks_named(graph.cycles[0])} waited for each other",
            "Check that these ranks make their calls in the same order.",
        )
    return (
        f"{waiting} waited in a call that no rank is missing from",
        "Check that the ranks agree on its op, size and dtype. If they do, suspect the network or"
        " a GPU, and run again with NCCL_DEBUG=INFO.",
    )


def _explain_failure(first: Finding) -> tuple[str, str]:
    return (
        "the job failed with no rank stalled beforehand",
        f"Start from the output of {ranks_named(first.ranks)}, and from the scheduler's or the"
        f" kernel's log if {agree(first.ranks, 'it', 'they')} printed nothing.",
    )


def _failure_findings(failures: list[Failure]) -> list[Finding]:
    """Each rank's first failure. Those in a call come last: a peer's going explains them."""
    first: dict[int, Failure] = {}
    for failure in failures:
        first.setdefault(failure.rank, failure)
    alike: dict[str, list[Failure]] = defaultdict(list)
    for failure in sorted(first.values(), key=lambda failure: failure.in_a_call):
        alike["in a call" if failure.in_a_call else failure.text].append(failure)
    findings = []
    for group in alike.values():
        ranks = sorted(failure.rank for failure in group)
        text = re.sub("^was ", agree(ranks, "was ", "were "), group[0].text)
        text = sentence(f"{ranks_named(ranks)} {text}")
        findings.append(Finding("failure", text, ranks, group[0].stack))
    return findings
