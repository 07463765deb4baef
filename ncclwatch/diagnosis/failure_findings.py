"""Describe the ranks that failed."""

import re
from collections import defaultdict

from ncclwatch.diagnosis.failures import Failure, first_of_each_rank
from ncclwatch.model.verdict import Finding
from ncclwatch.model.wording import agree, ranks_named, sentence


def failure_findings(failures: list[Failure]) -> list[Finding]:
    """Each rank's first failure. Echoes come last: a peer's going explains them."""
    alike: dict[object, list[Failure]] = defaultdict(list)
    for failure in sorted(first_of_each_rank(failures).values(), key=lambda failure: failure.echo):
        # Echoes of one trouble differ in their addresses and times.
        gist = (failure.call, bool(failure.timed_out_after)) if failure.echo else failure.text
        alike[gist].append(failure)
    findings = []
    for group in alike.values():
        ranks = sorted(failure.rank for failure in group)
        text = sentence(f"{ranks_named(ranks)} {told_of(ranks, group[0])}")
        findings.append(Finding("failure", text, ranks, group[0].stack))
    return findings


def echo_findings(failures: list[Failure]) -> list[Finding]:
    """What the backend told the ranks, without the launcher's clean-up after it."""
    return failure_findings([failure for failure in failures if failure.echo])


def told_of(ranks: list[int], failure: Failure) -> str:
    return re.sub("^was ", agree(ranks, "was ", "were "), failure.text)
