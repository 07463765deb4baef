"""Show the lines of a log that a verdict rests on, and correct the launcher where it is wrong."""

import re
from dataclasses import replace

from ncclwatch.model.job import Job
from ncclwatch.model.process import Quote
from ncclwatch.model.verdict import Finding, Verdict

MOST_QUOTES = 8


def with_quotes(verdict: Verdict, job: Job) -> Verdict:
    if verdict.kind == "healthy":
        return verdict
    named = dict.fromkeys([*verdict.culprits, *(r for f in verdict.evidence for r in f.ranks)])
    quotes = [(q, [r]) for r in named if r in job.ranks for q in job.ranks[r].quotes[:1]]
    unowned: list[tuple[Quote, list[int]]] = [(e.quote, []) for e in job.unowned if e.quote]
    quotes = quotes + unowned if verdict.culprits else unowned + quotes
    distinct: dict[str, Finding] = {}
    for quote, ranks in quotes or [(quote, []) for quote in job.quotes]:
        # Ranks that say the same thing differ in their rank, their times and their addresses.
        gist = re.sub(r"(?<![=\d])\d+|=\d+$", "", quote.text)
        distinct.setdefault(gist, Finding("quote", f"{quote}: {quote.text}", ranks))
    notes = []
    blamed = job.launcher_blames
    waited = blamed in job.ranks and blamed is not None and len(job.ranks[blamed].columns) > 0
    if blamed is not None and blamed not in verdict.culprits and (verdict.culprits or waited):
        role = "a victim" if verdict.culprits else "the first waiter to give up"
        text = f"The launcher's root cause, rank {blamed}, is only {role}"
        notes.append(Finding("note", text, [blamed]))
    shown = list(distinct.values())[:MOST_QUOTES]
    return replace(verdict, evidence=[*verdict.evidence, *notes, *shown])
