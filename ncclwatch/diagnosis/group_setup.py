"""Ranks made their groups differently. torch numbers them by count, so all later ones clash."""

from collections import defaultdict
from itertools import zip_longest

from ncclwatch.model.calls import INIT, NEW_GROUP, SetupCall, describe_call
from ncclwatch.model.job import Job, Rank
from ncclwatch.model.verdict import Finding, Verdict
from ncclwatch.model.wording import agree, ranks_named, sentence

ADVICE = (
    "Every rank must call new_group for every group, with the same members and in the same order,"
    " also where it is no member."
)


def find_unequal_groups(job: Job) -> Verdict | None:
    made = {n: calls for n, rank in job.ranks.items() if (calls := _groups_made(rank))}
    everyone = tuple(range(job.world_size))
    for place, in_turn in enumerate(zip_longest(*made.values()), 1):
        sides: dict[tuple[int, ...], dict[int, SetupCall]] = defaultdict(dict)
        for rank, call in zip(made, in_turn, strict=True):
            if call is not None:
                sides[tuple(sorted(call.members)) or everyone][rank] = call
        if len(sides) > 1:
            return _describe(sorted(sides.values(), key=len), place, job.world_size)
    return None


def _groups_made(rank: Rank) -> list[SetupCall]:
    """Since its world began. Empty if that is out of sight, since they could not be counted."""
    starts = [place for place, call in enumerate(rank.setup_calls) if call.function == INIT]
    calls = rank.setup_calls[starts[-1] :] if starts else []
    return [call for call in calls if call.function == NEW_GROUP and not call.is_local]


def _describe(sides: list[dict[int, SetupCall]], place: int, world_size: int) -> Verdict:
    has_majority = 2 * len(sides[-1]) > world_size
    culprits = sorted(rank for side in sides[:-1] for rank in side) if has_majority else []
    evidence = []
    for side in sides:
        call = next(iter(side.values()))
        text = sentence(f"{ranks_named(side)} called {describe_call(call)}")
        evidence.append(Finding("call", text, sorted(side), call.stack, call=call))
    who = f"{ranks_named(culprits)} {agree(culprits, 'differs', 'differ')}"
    summary = f"{who if culprits else 'the ranks disagree'} in the members of new group #{place}"
    return Verdict("mismatch", culprits, "high", summary, evidence, [ADVICE])
