"""Which of a dump's calls are really unfinished, and how far the rank has come in each group."""

from collections import defaultdict
from itertools import groupby

from ncclwatch.model.ops import LONGEST_OVERLAP, Role
from ncclwatch.sources.dumps.entries import Dump, Entry, Status

# So many calls that the counters have passed must be batches of one.
FEWEST_LEFTOVERS = 3


def statuses_by_group(dump: Dump) -> dict[str, Status]:
    """Only entries tie a status to its group, but both are numbered in the order of creation."""
    ids = dump.status_ids
    if len(dump.members) == len(dump.statuses) and all(map(str.isdecimal, dump.members)):
        names = sorted(dump.members, key=lambda name: (len(name), name))
        in_order = dict(zip(names, sorted(dump.statuses), strict=True))
        ids = in_order if ids.items() <= in_order.items() else ids
    elif "0" in dump.members and 0 not in ids.values():
        ids = {"0": 0} | ids
    return {name: dump.statuses[key] for name, key in ids.items() if key in dump.statuses}


def settle_batches(dump: Dump, statuses: dict[str, Status], batched: set[str]) -> None:
    """The members of a batch stay `scheduled` for ever. Its closing entry has their state."""
    by_group: dict[str, list[Entry]] = defaultdict(list)
    for entry in dump.entries:
        if entry.backend != "gloo":
            by_group[entry.group].append(entry)
    present = {entry.record_id for entry in dump.entries}
    for name, entries in by_group.items():
        batches, status = _batches(entries), statuses.get(name, Status(0, 0))
        # A dump of unfinished entries leaves out a closing entry that has finished.
        cut_off = [
            b for b in batches if not b[-1].closes_batch and b[-1].record_id + 1 not in present
        ]
        counted = {id(batch) for batch in cut_off if _is_counted_over(batch[-1], status)}
        uses_batches = name in batched or len(counted) >= FEWEST_LEFTOVERS
        uses_batches |= any(len(batch) > 1 for batch in batches)
        left_over = {id(b) for b in cut_off if len(b) > 1 or (uses_batches and id(b) in counted)}
        for batch in batches:
            is_over = batch[-1].is_over or id(batch) in left_over
            members = [entry for entry in batch if not entry.closes_batch]
            for behind, entry in enumerate(reversed(members)):
                entry.is_over, entry.overlap = is_over, min(behind, LONGEST_OVERLAP)
    dump.entries = [entry for entry in dump.entries if not entry.closes_batch]


def _batches(entries: list[Entry]) -> list[list[Entry]]:
    batches: list[list[Entry]] = []
    for _, run in groupby(entries, lambda entry: (entry.seq, entry.p2p_seq)):
        batch = list(run)
        # In some releases the closing entry has a number of its own.
        if batch[0].closes_batch and batches and not batches[-1][-1].closes_batch:
            batches[-1] += batch
        else:
            batches.append(batch)
    return batches


def _is_counted_over(entry: Entry, status: Status) -> bool:
    """Only a hint: every kind of call overwrites the same counters, in the order that they end."""
    is_idle = 0 < status.completed == status.enqueued
    return entry.op.role is not Role.COLLECTIVE and (is_idle or entry.p2p_seq <= status.completed)
