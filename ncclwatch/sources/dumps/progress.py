"""Which of a dump's calls are really unfinished, and how far the rank has come in each group."""

import numpy as np

from ncclwatch.model.lanes import ROLE_CODES
from ncclwatch.model.ops import LONGEST_OVERLAP
from ncclwatch.sources.dumps.entries import Dump, Status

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
    entries = dump.entries
    for name, rows in dump.rows_by_group().items():
        if not len(rows := rows[~entries["is_gloo"][rows]]):
            continue
        seqs, p2p_seqs, closes = (entries[n][rows] for n in ("seq", "p2p_seq", "closes_batch"))
        # In some releases the closing entry has a number of its own.
        goes_on = (seqs[1:] == seqs[:-1]) & (p2p_seqs[1:] == p2p_seqs[:-1]) | closes[1:] & ~closes[
            :-1
        ]
        is_transfer = ROLE_CODES[entries["op"][rows]] > 0
        if not (goes_on.any() or is_transfer.any()):
            continue
        batch_of = np.concatenate([[0], np.cumsum(~goes_on)])
        lasts, is_long = np.flatnonzero(np.append(~goes_on, True)), np.bincount(batch_of) > 1
        # A dump of unfinished entries leaves out a closing entry that has finished.
        is_followed = np.isin(entries["record_id"][rows[lasts]] + 1, entries["record_id"])
        cut_off = ~closes[lasts] & ~is_followed
        # Only a hint: every kind of call overwrites the same counters, in the order that they end.
        status = statuses.get(name, Status(0, 0))
        is_idle = 0 < status.completed == status.enqueued
        counted = cut_off & is_transfer[lasts] & (is_idle | (p2p_seqs[lasts] <= status.completed))
        uses_batches = name in batched or counted.sum() >= FEWEST_LEFTOVERS or is_long.any()
        left_over = (cut_off & is_long) | (counted & uses_batches)
        entries["is_over"][rows] = (entries["is_over"][rows[lasts]] | left_over)[batch_of]
        members = np.cumsum(~closes)
        entries["overlap"][rows] = np.minimum(members[lasts][batch_of] - members, LONGEST_OVERLAP)
    if entries["closes_batch"].any():
        dump.entries = entries[~entries["closes_batch"]]
