"""Which of a dump's calls are really unfinished, and how far the rank has come in each group."""

from collections import defaultdict
from itertools import groupby

from ncclwatch.model.ops import Role
from ncclwatch.sources.dumps.entries import Dump, Entry, Status

LONGEST_OVERLAP = 255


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


def settle_batches(dump: Dump, statuses: dict[str, Status]) -> None:
    """The members of a batch stay `scheduled` for ever. Its closing entry has their state."""
    by_group: dict[str, list[Entry]] = defaultdict(list)
    for entry in dump.entries:
        if entry.backend != "gloo":
            by_group[entry.group].append(entry)
    present = {entry.record_id for entry in dump.entries}
    newest = max(present, default=0)
    for name, entries in by_group.items():
        uses_batches = any(entry.closes_batch for entry in entries)
        for batch in _batches(entries):
            last = batch[-1]
            # A dump of unfinished entries leaves out a closing entry that has finished.
            lost_its_end = last.record_id + 1 not in present and last.record_id < newest
            is_batch = len(batch) > 1 or uses_batches
            is_over = last.is_over or (not last.closes_batch and is_batch and lost_its_end)
            is_over |= _is_counted_over(last, entries[-1], statuses.get(name))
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


def _is_counted_over(entry: Entry, latest: Entry, status: Status | None) -> bool:
    """Collectives, and sends and receives, overwrite the same counters with their own numbers."""
    if status is None or status.completed > status.enqueued:
        return False
    own, last = (e.seq if _is_collective(entry) else e.p2p_seq for e in (entry, latest))
    return (
        status.enqueued >= last
        and status.enqueued - last < 1000
        and own <= status.completed
        and (_is_collective(entry) == _is_collective(latest) or status.completed == status.enqueued)
    )


def _is_collective(entry: Entry) -> bool:
    return entry.op.role is Role.COLLECTIVE and not entry.closes_batch
