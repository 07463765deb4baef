"""Lists of ranks, stored as `[start, stop, step]` runs so that their size ignores the world's."""

from collections.abc import Iterable, Sequence

from ncclwatch.model.groups import LARGEST_WORLD


def to_runs(ranks: Iterable[int]) -> list[list[int]]:
    runs: list[list[int]] = []
    for rank in ranks:
        start, stop, step = runs[-1] if runs else (0, None, 0)
        if rank == stop:
            runs[-1][1] += step
        elif stop == start + step and rank != start:
            runs[-1] = [start, 2 * rank - start, rank - start]
        else:
            runs.append([rank, rank + 1, 1])
    return runs


def from_runs(runs: Iterable[Sequence[int]]) -> tuple[int, ...]:
    ranges = [range(start, stop, step) for start, stop, step in runs]
    if sum(map(len, ranges)) > LARGEST_WORLD:
        raise ValueError(f"a group has more than {LARGEST_WORLD:,} members")
    return tuple(rank for run in ranges for rank in run)
