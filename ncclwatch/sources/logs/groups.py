"""Work out the groups behind the timeouts, and their members."""

from collections import defaultdict
from dataclasses import dataclass, field

from ncclwatch.model.ops import op_named
from ncclwatch.sources.logs.facts import CHECKED_GROUP, WORLD, GroupName, Said, Work


@dataclass
class LoggedGroup:
    name: GroupName
    works: dict[int, list[Work]] = field(default_factory=lambda: defaultdict(list))
    places: dict[int, int] = field(default_factory=dict)  # rank in the group, by global rank
    members: tuple[int, ...] = ()  # empty if unknown

    @property
    def least_size(self) -> int:
        return max(self.stated_size, *(place + 1 for place in self.places.values()))

    @property
    def stated_size(self) -> int:
        """An all-gather's sizes give the group's away. 0 if there is none."""
        works = (work for own in self.works.values() for work in own)
        spread = (w for w in works if op_named(w.op).name in ("all_gather", "reduce_scatter"))
        sizes = (sorted((work.numel_in, work.numel_out)) for work in spread)
        ratios = (divmod(whole, share) for share, whole in sizes if share)
        return min((ratio for ratio, rest in ratios if ratio > 1 and not rest), default=0)


def groups_of(ranks: dict[int, Said]) -> tuple[list[LoggedGroup], dict[int, Work]]:
    """The groups whose calls can be compared, and the waits of the other ranks."""
    named = [(rank, w, *_named(w, said)) for rank, said in ranks.items() for w in said.works]
    # Ranks that all count as they do in the world are taken to be in it.
    in_world = all(rank == place for rank, _, name, place in named if name is None)
    groups: dict[tuple[str, int], LoggedGroup] = {}
    shared = _shared_names(named)
    loose: dict[int, Work] = {}
    for rank, work, name, place in named:
        name = name or (WORLD if in_world else None)
        if name is None or work.seq is None:
            loose.setdefault(rank, work)
            continue
        key = name.name, rank - place if name.name in shared else 0
        group = groups.setdefault(key, LoggedGroup(WORLD if name.is_world else name))
        if all(known.seq != work.seq for known in group.works[rank]):
            group.works[rank].append(work)
        group.places[rank] = place
    return list(groups.values()), loose


def infer_members(group: LoggedGroup, world_size: int | None) -> tuple[int, ...]:
    if group.name.is_world or group.name == CHECKED_GROUP:
        size = max(world_size or 0, group.stated_size)
        return tuple(range(max(size, group.least_size))) if size else ()
    (first, first_place), *others = sorted(group.places.items())
    if not others or not group.stated_size or others[0][1] <= first_place:
        return ()
    stride = (others[0][0] - first) // (others[0][1] - first_place)
    base = first - stride * first_place
    fits = all(rank == base + stride * place for rank, place in group.places.items())
    return (
        tuple(range(base, base + stride * group.least_size, stride)) if fits and base >= 0 else ()
    )


def _named(work: Work, said: Said) -> tuple[GroupName | None, int]:
    """Before torch 2.14 the timeout's own line names no group, and its rank may be of another."""
    same = (one for one in said.counters if one.failed == work.seq)
    counters = None if work.group else next(same, None)
    return (counters.group, counters.group_rank) if counters else (work.group, work.group_rank)


def _shared_names(named: list[tuple[int, Work, GroupName | None, int]]) -> set[str]:
    """Before torch 2.5, each process numbered its groups for itself."""
    holders: dict[tuple[str, int], set[int]] = defaultdict(set)
    for rank, _, name, place in named:
        if name is not None:
            holders[name.name, place].add(rank)
    return {name for (name, _), ranks in holders.items() if len(ranks) > 1}
