"""Line the ranks' dumps up as a `Job`."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ncclwatch.model.columns import Column, ColumnPool
from ncclwatch.model.groups import WORLD_LABEL, Group, Membership, Progress
from ncclwatch.model.job import NS, Job, Rank
from ncclwatch.model.lanes import NO_ROWS, ROLE_CODES, Rows
from ncclwatch.model.ops import Awaited, State
from ncclwatch.sources.dumps.entries import Dump
from ncclwatch.sources.dumps.progress import settle_batches, statuses_by_group
from ncclwatch.sources.sketch import BLANK, Sketch, site_id

COPIED = ("seq", "numel_in", "numel_out", "op", "dtype", "overlap", "stack")
# A dump has no time of its own. It is taken to be that of a job that has stood still this long.
STANDSTILL_SECONDS = 3600


def job_of(dumps: dict[int, Dump]) -> Job:
    return Lineup(dumps).job()


class Lineup:
    def __init__(self, dumps: dict[int, Dump]) -> None:
        self.dumps = dict(sorted(dumps.items()))
        listed = {id(ranks): ranks for dump in dumps.values() for ranks in dump.members.values()}
        self.world_size = max(*dumps, *(max(ranks, default=0) for ranks in listed.values()), 0) + 1
        self.statuses = {rank: statuses_by_group(dump) for rank, dump in dumps.items()}
        self.users: dict[str, dict[int, int]] = defaultdict(dict)  # each one's last collective
        self.backends: dict[str, str] = {}
        self.mixed: set[str] = set()  # groups that also carry sends and receives
        self.oldest_open: dict[str, int] = {}
        batched = {
            dump.groups[number]
            for dump in dumps.values()
            for number in np.unique(dump.entries["group"][dump.entries["closes_batch"]])
        }
        for rank, dump in self.dumps.items():
            settle_batches(dump, self.statuses[rank], batched)
            for name, rows in dump.rows_by_group().items():
                self.users[name][rank] = int(dump.entries["seq"][rows[-1]])
                self.backends[name] = dump.backends[name]
                if (
                    dump.entries["p2p_seq"][rows].any()
                    or ROLE_CODES[dump.entries["op"][rows]].any()
                ):
                    self.mixed.add(name)
                if (oldest := _oldest_open(dump, rows)) is not None:
                    self.oldest_open[name] = min(self.oldest_open.get(name, oldest), oldest)
        self.pool = ColumnPool()
        self.site_ids: dict[int, int] = {}  # by the id of a stack
        self.groups: dict[tuple[str, int], Group] = {}
        self.floors: dict[Group, int] = {}
        self.latest_ns = max(int(d.entries["created_ns"].max(initial=0)) for d in dumps.values())

    def job(self) -> Job:
        ranks = {number: self._rank(number, dump) for number, dump in self.dumps.items()}
        return Job(self.world_size, ranks)

    def _group(self, name: str, dump: Dump) -> Group:
        listed = dump.members.get(name)
        if (key := (name, id(listed or None))) not in self.groups:
            description = dump.descriptions.get(name) or (
                WORLD_LABEL if name == "0" else "undefined"
            )
            everyone = range(self.world_size) if name == "0" else self.users[name]
            members = listed or tuple(everyone)
            self.groups[key] = Group(name, description, self.backends.get(name, "nccl"), members)
        return self.groups[key]

    def _rank(self, number: int, dump: Dump) -> Rank:
        sketch, by_group = Sketch(), dump.rows_by_group()
        names = dict.fromkeys(
            [*dump.timeouts, *dump.members, *(["0"] if "0" in self.users else [])]
        )
        groups = {name: self._group(name, dump) for name in names if name in self.users}
        for name, group in groups.items():
            issued, finished = self._position(number, dump, name, by_group.get(name, NO_ROWS))
            progress = Progress.HOST if group.backend == "gloo" else Progress.QUEUE
            timeout = dump.timeouts.get(name) or None
            membership = Membership(group, timeout, progress, issued, finished_seq=finished)
            drifts = dump.has_one_counter and name in self.mixed and len(group.members) > 2
            sketch.join(replace(membership, is_numbered=not drifts))
        sites = [
            self.site_ids.get(id(s)) or self.site_ids.setdefault(id(s), site_id(s))
            for s in dump.stacks
        ]
        columns = self._columns(dump, {groups[n]: rows for n, rows in by_group.items()}, sketch)
        columns["stack"] = np.array(sites, np.uint64)[columns["stack"]]
        return sketch.rank(
            number,
            "dump",
            observed_at=self.latest_ns / NS + STANDSTILL_SECONDS,
            columns=self.pool.columns(columns),
            stacks=dict(zip(sites, dump.stacks, strict=True)),
            may_wait_unseen=dump.hides_transfers,
        )

    def _columns(
        self, dump: Dump, by_group: dict[Group, Rows], sketch: Sketch
    ) -> dict[str, Column]:
        entries, count = dump.entries, len(dump.entries)
        columns = {name: np.full(count, blank) for name, blank in BLANK.items()}
        columns |= {name: entries[name].copy() for name in COPIED}
        is_over, roles = entries["is_over"].copy(), ROLE_CODES[entries["op"]]
        kept = roles == 0
        for group, rows in by_group.items():
            columns["group"][rows] = sketch.group_ids[group]
            if group.backend == "gloo":
                is_over[rows] &= self._has_everyone_passed(dump, group, rows)
            # Counts are per rank, not per pair, so the unfinished ones pair up in order.
            counts: Counter[tuple[int, int]] = Counter()
            for row in rows[~kept[rows] & ~is_over[rows]].tolist():
                if 0 <= (place := int(entries["peer"][row])) < len(group.members):
                    counts[roles[row], place] += 1
                    columns["seq"][row], kept[row] = counts[roles[row], place], True
                    columns["peer"][row], columns["awaited"][row] = (
                        group.members[place],
                        Awaited.LATER,
                    )
        columns["issued_ns"] = np.maximum(entries["created_ns"], 1)
        columns["finished_ns"] = columns["issued_ns"] * is_over
        columns["state"] = np.where(is_over, State.FINISHED, State.PENDING)
        columns["index"] = np.cumsum(kept)
        return columns if kept.all() else {name: column[kept] for name, column in columns.items()}

    def _has_everyone_passed(self, dump: Dump, group: Group, rows: Rows) -> NDArray[np.bool_]:
        """Gloo retires a call that timed out, so only the other members can tell."""
        if group not in self.floors:
            users = self.users[group.name]
            self.floors[group] = min(users.get(r, 0) for r in group.members if r in self.dumps)
        seqs = dump.entries["seq"][rows]
        # Until a group's first call is over, its members are not all known.
        is_unlisted = group.name != "0" and group.name not in dump.members
        in_doubt = (seqs == 1) & (rows == len(dump.entries) - 1) & (len(group.members) == 1)
        return np.asarray((seqs <= self.floors[group]) & ~(in_doubt & is_unlisted))

    def _position(self, number: int, dump: Dump, name: str, rows: Rows) -> tuple[int, int]:
        """How many collectives the rank has issued, and how many it has finished."""
        status = self.statuses[number].get(name)
        mixed = name in self.mixed or self.backends[name] == "gloo"
        if len(rows):
            issued = max(
                int(dump.entries["seq"][rows[-1]]), status.enqueued if status and not mixed else 0
            )
            oldest = _oldest_open(dump, rows)
            return issued, issued if oldest is None else oldest - 1
        if status is not None and not mixed:
            return status.enqueued, min(status.completed, status.enqueued)
        ids = dump.entries["record_id"]
        if (
            (ids[0] == 0 and len(ids) > ids[-1]) if len(ids) else not dump.statuses
        ):  # all it ever did
            return 0, 0
        # It has no unfinished call here, and cannot have finished one that needs all the others.
        latest = max(self.users[name].values())
        return (self.oldest_open.get(name, latest + 1) - 1,) * 2


def _oldest_open(dump: Dump, rows: Rows) -> int | None:
    """The number of the oldest unfinished collective among those entries."""
    unfinished = dump.entries[rows[~dump.entries["is_over"][rows]]]
    seqs = unfinished["seq"][ROLE_CODES[unfinished["op"]] == 0]
    return int(seqs.min()) if len(seqs) else None
