"""Verdicts that rest on an error's text alone, and so name no rank."""

from dataclasses import replace

from ncclwatch.diagnosis.failures import Failure, echo_findings
from ncclwatch.model.frames import telling_frame
from ncclwatch.model.job import Job
from ncclwatch.model.known_errors import recognize
from ncclwatch.model.process import Origin, Raised
from ncclwatch.model.symptoms import is_echo
from ncclwatch.model.verdict import Finding, Kind, Verdict

WHO = {
    Origin.LAUNCHER: "the launcher",
    Origin.CALLBACK: "a future's callback",
    Origin.THREAD: "a background thread",
}


def find_unowned_error(job: Job, failures: list[Failure]) -> Verdict | None:
    """A process failed on its own account, and the log does not say which rank it was."""
    timeouts = [failure.at for failure in failures if failure.timed_out_after]
    own = [e for e in job.unowned if not is_echo(e.exception) and all(e.at < at for at in timeouts)]
    by_ranks = [error for error in own if error.origin is not Origin.LAUNCHER]
    if not (errors := by_ranks or ([] if failures else own)):
        return None
    error = max(errors, key=lambda error: recognize(error.exception) is not None)
    known, frame = recognize(error.exception), telling_frame(error.stack)
    kind: Kind = (known.kind if known else "crash") if by_ranks else "startup"
    advice = [] if known else [f"Fix the error{f' at {frame.place}' if frame else ''}."]
    if error.origin in (Origin.CALLBACK, Origin.THREAD):
        advice.append("The error was swallowed, so whatever waits for that result waits for ever.")
    summary = (
        f"{WHO.get(error.origin, 'a process')} failed with {error.exception.partition(':')[0]}"
    )
    summary += ", and the log gives no rank" if by_ranks else ""
    return Verdict(kind, [], "medium", summary, [_finding(error)], advice)


def find_known_error(job: Job, failures: list[Failure]) -> Verdict | None:
    """An error that is no fault of the rank that reports it."""
    for text in _first_errors(job, failures):
        if (known := recognize(text)) and not known.is_own:
            summary = known.cause.partition(". ")[0].rstrip(".")
            summary = summary[0].lower() + summary[1:]
            unowned = [_finding(error) for error in job.unowned if error.exception == text][:1]
            return Verdict(known.kind, [], "medium", summary, echo_findings(failures) or unowned)
    return None


def with_remedy(verdict: Verdict, job: Job, failures: list[Failure]) -> Verdict:
    """Put the cause and the remedy of a known error first."""
    of_culprits = [failure for failure in failures if failure.rank in verdict.culprits]
    texts = _first_errors(job, of_culprits or failures)
    errors = list(filter(None, map(recognize, texts)))
    fitting = [error for error in errors if error.kind == verdict.kind]
    # Any error in the launcher itself is a failed start.
    known = next(iter(fitting or (errors if verdict.kind == "startup" else ())), None)
    if known is None or (verdict.kind == "mismatch" and verdict.advice):
        return verdict
    was_killed = verdict.kind == "crash" and of_culprits and not of_culprits[0].exception
    verdict = replace(verdict, advice=verdict.advice[1:]) if was_killed else verdict
    is_said = known.cause.rstrip(".").lower() == verdict.summary.lower()
    return replace(
        verdict,
        advice=[f"{'' if is_said else known.cause} {known.remedy}".strip(), *verdict.advice],
    )


def _first_errors(job: Job, failures: list[Failure]) -> list[str]:
    of_ranks = (failure.exception for failure in failures[:16] if failure.exception)
    return [*of_ranks, *(error.exception for error in job.unowned)]


def _finding(error: Raised) -> Finding:
    return Finding("culprit", error.exception.splitlines()[0], [], error.stack)
