"""The report as text: the answer first, and one screen long at any world size."""

import os
import shlex
import textwrap
from collections.abc import Iterator
from pathlib import Path

from ncclwatch.model.verdict import Finding, Verdict
from ncclwatch.model.wording import counted, duration, ranks_named
from ncclwatch.views.stacks import WHOLE_TRAIL, steps_of

WIDTH, HEIGHT = 100, 24
FULL_REPORT = "Full report: ncclwatch analyze"
# Findings shown of each part, and steps in each stack; tried in turn until the report fits.
DETAIL_LEVELS = ((4, 9), (3, 9), (2, 7), (2, 5), (1, 5), (1, 3))
LONGEST_TEXT, LONGEST_QUOTE = 3 * WIDTH - 20, 2 * WIDTH - 25


def render(verdict: Verdict, closing: str = "Traces:") -> str:
    head = _wrapped(f"ncclwatch: {headline(verdict)}", indent="")
    for findings, steps in DETAIL_LEVELS:
        evidence = list(_evidence(verdict, findings, steps))
        advice = list(_advice(verdict, findings + 1))
        room = HEIGHT - 1 - len(head) - len(advice)
        if len(evidence) <= room:
            break
    else:
        evidence[max(room - 1, 0) :] = ["  ... --json has the rest."]
    lines = head + evidence + advice
    if verdict.path is not None:
        lines.append(closing_line(verdict.path, closing))
    return "\n".join(map(printable, lines)).rstrip()


def closing_line(path: Path, lead: str = FULL_REPORT) -> str:
    return printable(f"  {lead} {shell_path(path)}")


def printable(text: str) -> str:
    """Paths and exception messages must not be able to steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shell_path(path: Path) -> str:
    here = Path(os.path.realpath(os.curdir))
    nearby = here != Path("/") and path != here and path.is_relative_to(here)
    return shlex.quote(str(path.relative_to(here) if nearby else path))


def _evidence(verdict: Verdict, most_findings: int, most_steps: int) -> Iterator[str]:
    if verdict.evidence:
        yield ""
    by_part: dict[str, list[Finding]] = {}
    for finding in verdict.evidence:
        by_part.setdefault(finding.part, []).append(finding)
    for findings in by_part.values():
        for finding in findings[:most_findings]:
            yield from _finding(finding, most_steps)
        if rest := findings[most_findings:]:
            ranks = {rank for finding in rest for rank in finding.ranks}
            more = counted(len(rest), "more line" if rest[0].part == "quote" else "more place")
            more += f", on {ranks_named(ranks)}" if ranks and rest[0].part != "quote" else ""
            yield from _wrapped(f"And {more}; --json lists them all.")


def _advice(verdict: Verdict, most: int) -> Iterator[str]:
    if verdict.evidence or verdict.advice:
        yield ""
    for number, advice in enumerate(verdict.advice[:most]):
        yield from _wrapped(f"{'Also' if number else 'Next'}: {advice}")
    for notice in verdict.notices[:most]:
        yield from _wrapped(f"Note: {notice}")


def kind_and_doubt(verdict: Verdict) -> str:
    is_plain = verdict.confidence == "high" or verdict.kind == "unknown"
    return verdict.kind + ("" if is_plain else f", {verdict.confidence} confidence")


def headline(verdict: Verdict) -> str:
    text = f"{verdict.summary} ({kind_and_doubt(verdict)})."
    return f"{text} Timeout in {left}." if (left := time_left(verdict)) else text


def time_left(verdict: Verdict) -> str | None:
    """Until the wait times out, if it has yet to."""
    stall = verdict.stall
    if stall and stall.ongoing and stall.timeout and stall.timeout > stall.seconds:
        return duration(stall.timeout - stall.seconds)
    return None


def _finding(finding: Finding, most_steps: int) -> Iterator[str]:
    if finding.part == "quote":
        yield from _wrapped(
            finding.text[:LONGEST_QUOTE] + "..." * (len(finding.text) > LONGEST_QUOTE)
        )
        return
    whole_trail, steps = finding.part in WHOLE_TRAIL, steps_of(finding, most_steps)
    labels = ", ".join(f"{name}={value}" for name, value in finding.labels.items())
    ending = ":" if steps and whole_trail else "" if steps else "."
    yield from _wrapped(
        finding.text.rstrip("."), suffix=(f" [{labels[:WIDTH]}]" if labels else "") + ending
    )
    line = "" if whole_trail else "at "
    for number, step in enumerate(printable(step)[: WIDTH - 10] for step in steps):
        if number and len(line) + len(step) > WIDTH - 7:
            yield f"    {line}"
            line = f"> {step}"
        else:
            line += f" > {step}" if number else step
    if steps:
        yield f"    {line}"


def _wrapped(text: str, indent: str = "  ", suffix: str = "") -> list[str]:
    text = printable(text[: LONGEST_TEXT + 1])  # escapes make it longer
    text = text[:LONGEST_TEXT] + "..." * (len(text) > LONGEST_TEXT) + printable(suffix)
    return textwrap.wrap(
        text, WIDTH, initial_indent=indent, subsequent_indent="    ", break_on_hyphens=False
    )
