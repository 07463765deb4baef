"""Every rank's stack in one tree, which forks where the ranks' paths part."""

from collections import defaultdict
from typing import NamedTuple

from ncclwatch.model.frames import Stack
from ncclwatch.views.cast import Cast, Row
from ncclwatch.views.stacks import trail

MOST_STACKS, MOST_STEPS = 24, 40
Trail = tuple[str, ...]


class Branch(NamedTuple):
    depth: int
    steps: Trail  # outermost first
    row: Row


def stack_of(cast: Cast, number: int) -> Stack:
    """What the verdict shows of it, or else where it waits, ended or was last sampled."""
    rank, finding, wait = (
        cast.job.ranks[number],
        cast.findings.get(number),
        cast.waiting.get(number),
    )
    if finding and finding.stack and number in cast.culprits:
        return finding.stack
    if wait and (row := wait.rows[number]) is not None:
        return rank.stacks.get(int(rank.columns["stack"][row]), ())
    if wait and wait.began_at is not None:
        return wait.call.stack
    sampled = (sample.main_stack for sample in reversed(rank.samples) if sample.threads)
    return (rank.ending and rank.ending.stack) or next(sampled, ())


def merged_stacks(cast: Cast, stacks: dict[int, Stack]) -> tuple[list[Branch], int]:
    """The branches in reading order, and how many ranks are left out for their rare stacks."""
    by_stack: dict[Stack, list[int]] = defaultdict(list)
    for number, stack in stacks.items():
        by_stack[stack].append(number)
    alike: dict[Trail, list[int]] = defaultdict(list)
    for stack, ranks in by_stack.items():
        alike[tuple(trail(stack, MOST_STEPS))] += ranks
    alike.pop((), None)
    ordered = sorted(
        alike.items(), key=lambda one: (cast.culprits.isdisjoint(one[1]), -len(one[1]))
    )
    left_out = sum(len(ranks) for _, ranks in ordered[MOST_STACKS:])
    return _branches(cast, dict(ordered[:MOST_STACKS]), 0), left_out


def _branches(cast: Cast, trails: dict[Trail, list[int]], depth: int) -> list[Branch]:
    forks: dict[str, dict[Trail, list[int]]] = defaultdict(dict)
    for steps, ranks in trails.items():
        if steps:
            forks[steps[0]][steps] = ranks
    branches = []
    for fork in forks.values():
        columns = enumerate(zip(*fork, strict=False))
        shared = next((n for n, steps in columns if len(set(steps)) > 1), min(map(len, fork)))
        ranks = sorted(rank for some in fork.values() for rank in some)
        row = Row(ranks, cast.culprits.issuperset(ranks))
        branches.append(Branch(depth, next(iter(fork))[:shared], row))
        branches += _branches(
            cast, {steps[shared:]: some for steps, some in fork.items()}, depth + 1
        )
    return branches
