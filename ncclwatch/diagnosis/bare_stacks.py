"""Stacks alone show no odd rank out. Say where the ranks are."""

from collections import defaultdict

from ncclwatch.model.frames import Stack
from ncclwatch.model.job import Job
from ncclwatch.model.verdict import Finding, Verdict
from ncclwatch.model.wording import agree, counted, ranks_named, sentence

ADVICE = (
    "If the job has other nodes, attach there too and analyze the folder. If it hangs, run it again"
    " with ncclwatch.enable(), which sees sizes and groups."
)


def describe_stacks(job: Job) -> Verdict | None:
    if not job.ranks or any(rank.source != "stacks" for rank in job.ranks.values()):
        return None
    alike: dict[Stack, list[int]] = defaultdict(list)
    for number, rank in job.ranks.items():
        alike[rank.standing_stack].append(number)
    moving = alike.pop((), [])
    evidence = [
        Finding(
            "culprit",
            sentence(f"{ranks_named(at)} {agree(at, 'stands', 'stand')} still"),
            at,
            stack,
        )
        for stack, at in sorted(alike.items(), key=lambda place: len(place[1]))
    ]
    if moving and not any(len(rank.columns) for rank in job.ranks.values()):
        summary = f"no hang in the stacks of {counted(len(job.ranks), 'rank')}"
        moves = Finding("note", sentence(f"{ranks_named(moving)} moved between samples"), moving)
        return Verdict("healthy", [], "low", summary, [moves, *evidence])
    summary = (
        f"the ranks stand still at {counted(len(alike), 'place')}, and none is the odd one out"
    )
    return Verdict("unknown", [], "low", summary, evidence, [ADVICE])
