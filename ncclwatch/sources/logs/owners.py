"""Tie what was said to global ranks, where the log allows it."""

from collections import defaultdict
from dataclasses import replace

from ncclwatch.model.process import Origin
from ncclwatch.model.symptoms import is_echo
from ncclwatch.sources.logs.facts import Attempt, Said
from ncclwatch.sources.logs.prefixes import Speaker

LARGEST_NODE = 8


def by_rank(attempt: Attempt) -> tuple[dict[int, Said], Said]:
    """What each rank said, and the rest."""
    seen_as: dict[tuple[str, str], set[int]] = defaultdict(set)
    for speaker in attempt.said:
        if speaker.rank is not None and speaker.stream[0]:
            seen_as[speaker.stream].add(speaker.rank)
    ranks: dict[int, Said] = defaultdict(Said)
    rest, base = Said(), only_base(attempt)
    for speaker, said in attempt.said.items():
        if (rank := _rank_of(speaker, seen_as, attempt, base)) is not None:
            by_launcher = [error for error in said.errors if error.origin is Origin.LAUNCHER]
            rest.errors += by_launcher
            ranks[rank].absorb(
                replace(said, errors=[e for e in said.errors if e not in by_launcher])
            )
        else:
            rest.works, rest.counters = rest.works + said.works, rest.counters + said.counters
            rest.errors, rest.exit = rest.errors + said.errors, rest.exit or said.exit
    _place_works(ranks, rest)
    _place_errors(ranks, rest)
    return dict(sorted(ranks.items())), rest


def only_base(attempt: Attempt) -> int | None:
    """What to add to a local rank, if the log is of one node."""
    if bases := attempt.bases:
        return min(bases) if len(bases) == 1 else None
    on_the_node = len(attempt.killed_pids) or LARGEST_NODE
    return 0 if min(attempt.ranks, default=0) < on_the_node else None


def _rank_of(
    speaker: Speaker, seen_as: dict[tuple[str, str], set[int]], attempt: Attempt, base: int | None
) -> int | None:
    (kind, label), known = speaker.stream, seen_as.get(speaker.stream, set())
    if speaker.rank is not None:
        return speaker.rank
    if kind in ("task", "mpi") and attempt.has_node_launcher:
        return None
    if known and kind in ("task", "mpi", "tee", "pid", "file"):
        return min(known) if len(known) == 1 else None
    if kind == "tee":
        return None if base is None else base + int(label)
    return int(label) if kind in ("task", "mpi", "file") else None


def _place_works(ranks: dict[int, Said], rest: Said) -> None:
    """Without a prefix, a message has only its rank in a group, which may not be the world."""
    placed = {w.identity for s in ranks.values() for w in s.works}
    works = [w for w in rest.works if w.identity not in placed]
    counters = [one for one in rest.counters if one.group.is_world]
    in_subgroup = len(counters) < len(rest.counters) or any(
        work.group and not work.group.is_world for work in works
    )
    # No rank times out twice in one call, so such lines are from the members of several groups.
    numbered = [(work.group_rank, work.seq) for work in works if work.seq]
    clash = len(set(numbered)) < len(numbered)
    rest.works = works if in_subgroup or clash else []
    if not rest.works:
        for work in works:
            ranks[work.group_rank].works.append(work)
        for one in counters:
            ranks[one.group_rank].counters.append(one)


def _place_errors(ranks: dict[int, Said], rest: Said) -> None:
    """Tracebacks without a prefix are those of the ranks that exited with no word of their own."""
    fatal = [error for error in rest.errors if error.origin is Origin.FATAL]
    mute = [s for s in ranks.values() if s.exit and s.exit.code > 0 and not (s.errors or s.works)]
    echoes = {is_echo(error.text) for error in fatal}
    if not mute or len(echoes) != 1:
        return
    # A rank that lost a peer may have exited with the very same code.
    if echoes == {False} and len(fatal) < len(mute):
        mute = [said for said in mute if said.exit and said.exit.is_first]
    alike = echoes == {True} or len({error.text.partition(":")[0] for error in fatal}) == 1
    for said, error in zip(mute, fatal if alike else (), strict=False):
        said.errors.append(error)
        rest.errors.remove(error)
