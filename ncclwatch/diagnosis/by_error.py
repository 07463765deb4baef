"""What an error's text alone tells: advice, and verdicts that name no rank."""

from ncclwatch.diagnosis.failure_findings import echo_findings
from ncclwatch.diagnosis.failures import Failure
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
    advice = known_advice(kind, job, failures)
    if not known:
        advice.append(f"Fix the error{f' at {frame.place}' if frame else ''}.")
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
            cause, _, advice = known.advice.partition(". ")
            summary = cause[0].lower() + cause[1:]
            unowned = [_finding(error) for error in job.unowned if error.exception == text][:1]
            evidence = echo_findings(failures) or unowned
            return Verdict(known.kind, [], "medium", summary, evidence, [advice])
    return None


def known_advice(kind: Kind, job: Job, failures: list[Failure]) -> list[str]:
    """That of the first known error of this kind, if the ranks or the log show one."""
    errors = list(filter(None, map(recognize, _first_errors(job, failures))))
    fitting = [error for error in errors if error.kind == kind]
    # Any error in the launcher itself is a failed start.
    return [error.advice for error in fitting or (errors if kind == "startup" else [])][:1]


def _first_errors(job: Job, failures: list[Failure]) -> list[str]:
    of_ranks = (failure.exception for failure in failures[:16] if failure.exception)
    return [*of_ranks, *(error.exception for error in job.unowned)]


def _finding(error: Raised) -> Finding:
    return Finding("culprit", error.exception.splitlines()[0], [], error.stack)
