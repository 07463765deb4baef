"""A rank raised, or was killed, before anything else went wrong."""

import signal

from ncclwatch.diagnosis.by_error import known_advice
from ncclwatch.diagnosis.failure_findings import failure_findings, told_of
from ncclwatch.diagnosis.failures import Failure, as_failure
from ncclwatch.diagnosis.graph import WaitGraph
from ncclwatch.diagnosis.standing import Standing
from ncclwatch.diagnosis.waiters import waiter_findings
from ncclwatch.model.frames import telling_frame
from ncclwatch.model.known_errors import KNOWN_ERRORS, SIGKILL_REMEDY, recognize
from ncclwatch.model.process import Origin
from ncclwatch.model.verdict import Finding, Verdict
from ncclwatch.model.wording import agree, ranks_named, sentence

KILLED = f"{KNOWN_ERRORS['killed'].cause} {SIGKILL_REMEDY}"
SIGNAL_ADVICE: dict[int | None, str] = {
    None: "If {host} is still up, this looks like a kill. " + KILLED,
    -signal.SIGKILL: KILLED,
    -signal.SIGSEGV: "Native code crashed at {place}. Check that library's build against torch's,"
    " or get a core dump with `ulimit -c unlimited`.",
    -signal.SIGBUS: "A mapped file ran out of room at {place}. Check that /dev/shm is not full.",
    -signal.SIGABRT: "Native code aborted. Its reason is in the stderr of {who}.",
}


def unwinding_into(standing: Standing, row: int) -> Failure | None:
    """The exception whose `except` or `finally` block made this call."""
    index = standing.columns["index"][row]
    for raised in standing.rank.raised:
        if raised.origin is Origin.HANDLED and raised.call_index == index:
            failure = as_failure(standing.rank, raised, standing.offset)
            return None if failure.echo else failure
    return None


def describe_crash(graph: WaitGraph, crashes: list[Failure], failures: list[Failure]) -> Verdict:
    first, culprits = crashes[0], sorted(crash.rank for crash in crashes)
    standing, who = graph.scene.everyone[first.rank], ranks_named(culprits)
    rank, stack = standing.rank, first.stack or standing.last_call_site
    process = agree(culprits, rank.whereabouts, "")
    text = sentence(f"{who}{process} {told_of(culprits, first)}")
    text += "" if first.stack or not standing.last_call_site else ". The last call was"
    labels = rank.labels_at(first.at + standing.offset)
    evidence = [Finding("culprit", text, culprits, stack, labels)]
    waits = [wait for wait in graph.leading_to(culprits) if wait.waiter.rank.is_live]
    evidence += waiter_findings(waits, culprits)
    others = [failure for failure in failures if failure.rank not in culprits]
    evidence += failure_findings(others)

    known = recognize(first.exception)
    kind = known.kind if known and known.is_own else "crash"
    advice = known_advice(kind, graph.job, crashes)
    # A log may know why a rank was killed, but an exception needs an answer of its own.
    is_explained = known and known.is_own if first.exception else advice
    if not is_explained:
        frame = telling_frame(stack)
        place, host = frame.place if frame else "its last call", rank.host or "its host"
        advice.append(_general_advice(first, others).format(who=who, place=place, host=host))
    certain = first.exception or first.stack or first.exit_code == -signal.SIGKILL
    return Verdict(
        kind=kind,
        culprits=culprits,
        confidence="high" if certain else "medium",
        summary=f"{who} {told_of(culprits, first).partition(':')[0]}"
        + (", before any other rank failed" if others else ""),
        evidence=evidence,
        advice=advice,
        stall=waits[0].as_stall() if waits else None,
        proven=any(wait.is_for_good for wait in waits),
    )


def _general_advice(first: Failure, others: list[Failure]) -> str:
    if not first.exception:
        return SIGNAL_ADVICE.get(
            first.exit_code, "See the output of {who}, and the logs of {host}."
        )
    are_echoes = others and all(other.echo or not other.exception for other in others)
    follow = " The errors of the others follow from it." if are_echoes else ""
    return "Fix the error at {place}." + follow
