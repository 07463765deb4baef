"""Line the ranks' dumps up as a `Job`."""

from collections import Counter, defaultdict
from dataclasses import replace

from ncclwatch.model.groups import WORLD_LABEL, Group, Membership, Progress
from ncclwatch.model.job import NS, Job, Rank
from ncclwatch.model.ops import Awaited, Role, State
from ncclwatch.sources.dumps.entries import Dump, Entry
from ncclwatch.sources.dumps.progress import settle_batches, statuses_by_group
from ncclwatch.sources.sketch import Sketch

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
        batched = {e.group for dump in dumps.values() for e in dump.entries if e.closes_batch}
        for rank, dump in self.dumps.items():
            settle_batches(dump, self.statuses[rank], batched)
            for entry in dump.entries:
                self.users[entry.group][rank] = entry.seq
                self.backends[entry.group] = entry.backend
                if entry.p2p_seq or entry.op.role is not Role.COLLECTIVE:
                    self.mixed.add(entry.group)
                if not entry.is_over and entry.op.role is Role.COLLECTIVE:
                    known = self.oldest_open.get(entry.group, entry.seq)
                    self.oldest_open[entry.group] = min(known, entry.seq)
        self.groups: dict[tuple[str, int], Group] = {}
        self.floors: dict[Group, int] = {}
        self.latest_ns = max((e.created_ns for d in dumps.values() for e in d.entries), default=0)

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
        sketch = Sketch()
        names = dict.fromkeys(
            [*dump.timeouts, *dump.members, *(["0"] if "0" in self.users else [])]
        )
        groups = {name: self._group(name, dump) for name in names if name in self.users}
        for name, group in groups.items():
            issued, finished = self._position(number, dump, name)
            progress = Progress.HOST if group.backend == "gloo" else Progress.QUEUE
            timeout = dump.timeouts.get(name) or None
            membership = Membership(group, timeout, progress, issued, finished_seq=finished)
            drifts = dump.has_one_counter and name in self.mixed and len(group.members) > 2
            sketch.join(replace(membership, is_numbered=not drifts))
        counts: Counter[tuple[str, Role, int]] = Counter()
        sites: dict[int, int] = {}
        for entry in dump.entries:
            group, is_over = groups[entry.group], self._is_over(entry, dump)
            fields = {"seq": entry.seq, "overlap": entry.overlap, "dtype": entry.dtype}
            if entry.op.role is not Role.COLLECTIVE:
                if entry.peer is None or entry.peer >= len(group.members) or is_over:
                    continue
                # Counts are per rank, not per pair, so the unfinished ones pair up in order.
                fields["peer"] = peer = group.members[entry.peer]
                counts[entry.group, entry.op.role, peer] += 1
                fields |= {
                    "seq": counts[entry.group, entry.op.role, peer],
                    "awaited": Awaited.LATER,
                }
            fields |= {"numel_in": entry.numel_in, "numel_out": entry.numel_out}
            if id(entry.stack) not in sites:
                sites[id(entry.stack)] = sketch.site(entry.stack)
            at = max(entry.created_ns, 1)
            fields |= {"issued_ns": at, "finished_ns": at * is_over}
            state = State.FINISHED if is_over else State.PENDING
            sketch.add(entry.op, group, sites[id(entry.stack)], state=state, **fields)
        observed_at = self.latest_ns / NS + STANDSTILL_SECONDS
        hides = dump.hides_transfers
        return sketch.rank(number, "dump", observed_at, may_wait_unseen=hides)

    def _is_over(self, entry: Entry, dump: Dump) -> bool:
        """Gloo retires a call that timed out, so only the other members can tell."""
        if entry.backend != "gloo" or not entry.is_over:
            return entry.is_over
        group = self._group(entry.group, dump)
        if group not in self.floors:
            users = self.users[entry.group]
            self.floors[group] = min(users.get(r, 0) for r in group.members if r in self.dumps)
        # Until a group's first call is over, its members are not all known.
        is_first = entry.seq == 1 and entry.group != "0" and entry.group not in dump.members
        in_doubt = is_first and entry is dump.entries[-1] and len(group.members) == 1
        return entry.seq <= self.floors[group] and not in_doubt

    def _position(self, number: int, dump: Dump, name: str) -> tuple[int, int]:
        """How many collectives the rank has issued, and how many it has finished."""
        own, status = [e for e in dump.entries if e.group == name], self.statuses[number].get(name)
        unfinished = [e.seq for e in own if not e.is_over and e.op.role is Role.COLLECTIVE]
        mixed = name in self.mixed or self.backends[name] == "gloo"
        if own:
            issued = max(own[-1].seq, status.enqueued if status and not mixed else 0)
            return issued, min(unfinished, default=issued + 1) - 1
        if status is not None and not mixed:
            return status.enqueued, min(status.completed, status.enqueued)
        ids = [entry.record_id for entry in dump.entries]
        if (ids[0] == 0 and len(ids) > ids[-1]) if ids else not dump.statuses:  # all it ever did
            return 0, 0
        # It has no unfinished call here, and cannot have finished one that needs all the others.
        latest = max(self.users[name].values())
        return (self.oldest_open.get(name, latest + 1) - 1,) * 2
