"""Make one verdict out of several."""

from dataclasses import replace

from ncclwatch.model.verdict import Finding, Verdict


def together(verdicts: list[Verdict]) -> Verdict:
    """Independent faults. The first gives the kind."""
    return replace(
        verdicts[0],
        culprits=sorted({rank for verdict in verdicts for rank in verdict.culprits}),
        summary=", and ".join(verdict.summary for verdict in verdicts),
        evidence=[finding for verdict in verdicts for finding in verdict.evidence],
        advice=[advice for verdict in verdicts for advice in verdict.advice],
    )


def followed_by(cause: Verdict, later: Verdict | None) -> Verdict:
    """The earlier fault takes the blame, and the later one is shown as its outcome."""
    if later is None:
        return cause
    news = [finding for finding in later.evidence if finding not in cause.evidence]
    outcome = [Finding("note", f"In the end, {later.summary}"), *news]
    return replace(cause, evidence=cause.evidence + outcome, stall=later.stall, proven=later.proven)
