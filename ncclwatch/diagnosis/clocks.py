"""Put hosts on one timeline. Their clocks can differ by minutes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from ncclwatch.model.calls import DESTROY, INIT
from ncclwatch.model.columns import Columns
from ncclwatch.model.groups import Progress
from ncclwatch.model.job import NS, Job, Rank
from ncclwatch.model.lanes import NEEDS_EVERYONE, Rows
from ncclwatch.model.ops import State

EVENTS_PER_GROUP = 8
# Hosts run ahead of their GPUs by different amounts, so a smaller gap says nothing of the clocks.
ROUGH_SECONDS = 1.0
Events = Iterator[tuple[Hashable, float]]


def clock_offsets(job: Job) -> dict[str, float]:
    """How far each host's clock is ahead of the first host's; 0 where nothing ties them."""
    hosts = list(dict.fromkeys(rank.host for rank in job.ranks.values()))
    if not any(rank.has_measured_times for rank in job.ranks.values()):
        return dict.fromkeys(hosts, 0.0)  # their source has put them on one timeline
    islands = {host: {host: 0.0} for host in hosts}
    for events_of, least_gap in ((_shared_ends, 0.0), (_shared_starts, ROUGH_SECONDS)):
        if len(islands) > 1:
            islands = _joined(job, islands, events_of, least_gap)
    return {host: offset for island in islands.values() for host, offset in island.items()}


def _joined(
    job: Job,
    islands: dict[str, dict[str, float]],
    events_of: Callable[[Rank], Events],
    least_gap: float,
) -> dict[str, dict[str, float]]:
    """An island holds the offsets of the hosts that are tied so far, under its first host."""
    home = {host: name for name, island in islands.items() for host in island}
    events: dict[str, dict[Hashable, float]] = defaultdict(dict)
    witnesses: dict[Hashable, dict[str, None]] = defaultdict(dict)
    for rank in job.ranks.values():
        name = home[rank.host]
        for event, at in events_of(rank):
            events[name][event] = at - islands[name][rank.host]
            witnesses[event][name] = None

    joined: dict[str, dict[str, float]] = defaultdict(dict)
    true_times: dict[Hashable, float] = {}
    placed: set[str] = set()
    for first in islands:
        reached = [first]
        for name in reached:
            if name in placed:
                continue
            placed.add(name)
            gaps = [at - true_times[e] for e, at in events[name].items() if e in true_times]
            gap = float(np.median(gaps)) if gaps else 0.0
            gap = gap if abs(gap) > least_gap else 0.0
            joined[first] |= {host: offset + gap for host, offset in islands[name].items()}
            for event, at in events[name].items():
                if event not in true_times:
                    true_times[event] = at - gap
                    reached.extend(witnesses[event])
    return joined


def _shared_ends(rank: Rank) -> Events:
    """Things that end at nearly the same moment on every rank that takes part."""
    columns = rank.columns
    for group_id, rows in columns.shared(_meetings).items():
        membership = rank.memberships.get(group_id)
        if membership and membership.exact_collectives:
            last = columns.at(
                rows[columns["state"][rows] == State.FINISHED.value][-EVENTS_PER_GROUP:]
            )
            for seq, ended_ns in zip(
                last["seq"].tolist(), last["finished_ns"].tolist(), strict=True
            ):
                yield (membership.group, seq), ended_ns / NS
    # Gloo connects a group's members as it is made; NCCL leaves that for the first call.
    connects = all(m.progress is Progress.HOST for m in rank.memberships.values())
    for setup in rank.setup_calls[:1]:
        if connects and setup.finished_at and not setup.error and setup.function != DESTROY:
            yield (setup.function, setup.members), setup.finished_at


def _shared_starts(rank: Rank) -> Events:
    """Where nothing tells when work ends, the hosts still issue it at about the same time."""
    for group_id, rows in rank.columns.shared(_landmarks).items():
        membership, calls = rank.memberships.get(group_id), rank.columns.at(rows)
        if membership and membership.exact_collectives:
            for seq, at_ns in zip(calls["seq"].tolist(), calls["issued_ns"].tolist(), strict=True):
                yield (membership.group, seq), at_ns / NS
    for setup in rank.setup_calls[:1]:
        if setup.function == INIT and setup.finished_at and not setup.error:
            yield INIT, setup.finished_at


def _meetings(columns: Columns) -> dict[int, Rows]:
    """By group, the calls that need every member."""
    rows = np.flatnonzero(NEEDS_EVERYONE[columns["op"]])
    groups = columns["group"][rows]
    return {group_id: rows[groups == group_id] for group_id in np.unique(groups).tolist()}


def _landmarks(columns: Columns) -> dict[int, Rows]:
    """Ranks stop at different calls, so go back in ever longer, round steps."""
    found = {}
    for group_id, rows in columns.shared(_meetings).items():
        seqs = columns["seq"][rows]
        wanted = seqs[-1] >> np.arange(24) << np.arange(24)
        found[group_id] = rows[
            np.isin(seqs, wanted[:, None] - (np.arange(3) << np.arange(24)[:, None]))
        ]
    return found
