"""Put hosts on one timeline. Their clocks can differ by minutes."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from statistics import median

import numpy as np

from ncclwatch.model.calls import DESTROY
from ncclwatch.model.groups import Progress
from ncclwatch.model.job import NS, Job, Rank
from ncclwatch.model.ops import OPS, State

NEEDS_EVERYONE = np.array([op.needs_everyone for op in OPS])
EVENTS_PER_GROUP = 8


def clock_offsets(job: Job) -> dict[str, float]:
    """How far each host's clock is ahead of the first host's; 0 where nothing ties them."""
    hosts = list(dict.fromkeys(rank.host for rank in job.ranks.values()))
    if len(hosts) == 1:
        return {hosts[0]: 0.0}
    events: dict[str, dict[Hashable, float]] = defaultdict(dict)
    witnesses: dict[Hashable, set[str]] = defaultdict(set)
    for rank in job.ranks.values():
        for event, at in _shared_events(rank):
            events[rank.host][event] = at
            witnesses[event].add(rank.host)

    offsets: dict[str, float] = {}
    true_times: dict[Hashable, float] = {}
    for first in hosts:
        reached = [first]
        while reached:
            if (host := reached.pop()) in offsets:
                continue
            gaps = [at - true_times[e] for e, at in events[host].items() if e in true_times]
            offsets[host] = median(gaps) if gaps else 0.0
            for event, at in events[host].items():
                if event not in true_times:
                    true_times[event] = at - offsets[host]
                    reached.extend(witnesses[event])
    return offsets


def _shared_events(rank: Rank) -> Iterator[tuple[Hashable, float]]:
    """Things that end at nearly the same moment on every rank that takes part."""
    records = rank.records
    together = records[(records["state"] == State.FINISHED) & NEEDS_EVERYONE[records["op"]]]
    for group_id, membership in rank.memberships.items():
        if membership.exact_collectives:
            for record in together[together["group"] == group_id][-EVENTS_PER_GROUP:]:
                yield (membership.group, int(record["seq"])), record["finished_ns"] / NS
    # Gloo connects a group's members as it is made; NCCL leaves that for the first call.
    connects = all(m.progress is Progress.HOST for m in rank.memberships.values())
    for setup in rank.setup_calls[:1]:
        if connects and setup.finished_at and not setup.error and setup.function != DESTROY:
            yield (setup.function, setup.members), setup.finished_at
