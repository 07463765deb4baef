"""Find the waits inside the calls that make and destroy groups."""

from collections import defaultdict
from collections.abc import Iterator

from ncclwatch.diagnosis.standing import Standing
from ncclwatch.diagnosis.wait import Wait
from ncclwatch.model.calls import DESTROY, INIT, SetupCall
from ncclwatch.model.thresholds import stall_threshold


def setup_waits(standings: dict[int, Standing], world_size: int) -> Iterator[Wait]:
    inside: dict[tuple[str, tuple[int, ...]], dict[Standing, SetupCall]] = defaultdict(dict)
    for standing in standings.values():
        if (setup := standing.open_setup) and not standing.dead and not standing.stopped:
            inside[setup.function, setup.members][standing] = setup

    for (function, members), waiters in inside.items():
        needed = () if function == DESTROY else members or range(world_size)
        unseen = frozenset(rank for rank in needed if rank not in standings)
        first = min(waiters, key=lambda standing: waiters[standing].issued_at - standing.offset)
        others = (standings[rank] for rank in needed if rank in standings)
        holders = frozenset(s.rank.rank for s in others if _holds_up(s, first, waiters[first]))
        for standing, setup in waiters.items():
            threshold = stall_threshold(setup.timeout, standing.rank.stall_seconds)
            if function == INIT and not holders:
                # Ranks that are still importing torch have no trace yet, and that is normal.
                threshold = min(4 * threshold, (setup.timeout or float("inf")) / 2)
            since = setup.issued_at - standing.offset
            yield Wait(standing, setup, None, since, setup.timeout, threshold, holders, unseen)


def _holds_up(other: Standing, waiter: Standing, setup: SetupCall) -> bool:
    theirs, ours = _alike(other, setup), _alike(waiter, setup)
    if theirs and not other.is_past(theirs[-1].finished_at):
        return other.stopped
    # Some backends let a member through without the others, so it may have come and gone.
    began = setup.issued_at - waiter.offset
    left_since = any((call.finished_at or 0.0) - other.offset >= began for call in theirs)
    has_world = any(not other.is_past(m.destroyed_at) for m in other.rank.memberships.values())
    enabled_after_it = setup.function == INIT and not theirs and has_world
    return not (left_since or enabled_after_it or len(theirs) >= len(ours))


def _alike(standing: Standing, setup: SetupCall) -> list[SetupCall]:
    wanted = (setup.function, setup.members)
    return [call for call in standing.setup_calls if (call.function, call.members) == wanted]
