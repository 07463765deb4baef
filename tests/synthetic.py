"""Write down a job's evidence call by call, for shapes and sizes that no CPU job can show."""

import numpy as np

from ncclwatch.diagnosis.engine import diagnose
from ncclwatch.model.columns import RECORD, Columns
from ncclwatch.model.frames import Frame
from ncclwatch.model.groups import Group, Membership, Progress
from ncclwatch.model.job import NS, Job, Rank
from ncclwatch.model.ops import DTYPES, NO_PEER, OPS, REDUCE_OPS, Awaited, Role, State
from ncclwatch.model.process import Sample, ThreadSample

EPOCH = 1_800_000_000
OP_CODES = {op.name: code for code, op in reversed(list(enumerate(OPS)))}


def stack_at(function, line=1):
    return Frame("/job/train.py", "<module>", 99), Frame("/job/train.py", function, line)


class Process:
    """One rank. Times are seconds since the job began, and its clock may be `skew` ahead."""

    def __init__(self, rank):
        self.rank, self.host, self.skew = rank, "node0", 0.0
        self.rows, self.counts, self.group_ids = [], {}, {}
        self.stacks, self.splits, self.errors = {}, {}, {}
        self.replays = False
        self.fields = {}  # of its `Rank`

    def clock(self, at):
        return EPOCH + self.skew + at

    def ns(self, at):
        return int(self.clock(at) * NS)

    @staticmethod
    def is_transfer(row):
        return OPS[row["op"]].role is not Role.COLLECTIVE

    def call(self, op, group, at, done=None, **details):
        """`done` is when it finished. Until then a Gloo caller is blocked, unless told not."""
        on_host = group.backend == "gloo"
        peer, role = details.get("peer", NO_PEER), OPS[OP_CODES[op]].role
        lane = group if role is Role.COLLECTIVE else (group, role, peer)
        self.counts[lane] = self.counts.get(lane, 0) + 1
        blocked = details.get("blocked", on_host)
        watched = blocked or not on_host
        state = State.FINISHED if done else State.PENDING if watched else State.UNKNOWN
        if "error" in details:
            state, self.errors[len(self.rows) + 1] = State.FAILED, details["error"]
        numel = details.get("numel", 4)
        row = {
            "index": len(self.rows) + 1,
            "thread": details.get("thread", 1),
            "stack": self._id(self.stacks, details.get("stack", stack_at("step"))),
            "splits": self._id(self.splits, details["splits"]) if "splits" in details else 0,
            "seq": self.counts[lane],
            "numel_in": numel,
            "numel_out": details.get("numel_out", numel),
            "tag": details.get("tag", 0),
            "issued_ns": self.ns(at),
            "blocked_ns": self.ns(at) if blocked else 0,
            "finished_ns": self.ns(done) if done else 0,
            "group": self.group_ids[group],
            "peer": peer,
            "op": OP_CODES[op],
            "dtype": DTYPES.index(details.get("dtype", "float32")),
            "reduce_op": REDUCE_OPS.index(details.get("reduce_op")),
            "state": details.get("state", state),
            "awaited": Awaited.AT_ONCE if details.get("blocked", True) else Awaited.NOT_YET,
            "overlap": 0,
        }
        self.rows.append(row)
        return row

    def seen_at(self, at, stack, **fields):
        thread = ThreadSample(1, "MainThread", stack)
        sample = Sample(self.clock(at), (thread,), **{"cpu": 0.0} | fields)
        self.fields.setdefault("samples", []).append(sample)

    def evidence(self, now, timeout):
        now = self.clock(now)
        rows = [tuple(row[name] for name in RECORD.names) for row in self.rows]
        progress = {"gloo": Progress.HOST}
        memberships = {
            number: Membership(
                group, timeout, progress.get(group.backend, Progress.QUEUE), has_graphs=self.replays
            )
            for group, number in self.group_ids.items()
        }
        fields = {
            **dict.fromkeys(("observed_at", "heartbeat_at", "device_read_at"), now),
            "columns": Columns.of(np.array(rows, RECORD)),
            "memberships": memberships,
            "stacks": {number: stack for stack, number in self.stacks.items()},
            "splits": {number: splits for splits, number in self.splits.items()},
            "threads": {1: "MainThread", 2: "prefetch"},
            "errors": self.errors,
        }
        pid, started_at = 1000 + self.rank, self.clock(0)
        return Rank(self.rank, self.host, pid, started_at, **fields | self.fields)

    @staticmethod
    def _id(known, value):
        return known.setdefault(value, abs(hash(value)))


class Script(list):
    """The processes of a job, by rank."""

    def __init__(self, size, backend="gloo"):
        super().__init__(Process(rank) for rank in range(size))
        self.backend, self.groups = backend, []
        self.world = self.group(range(size), "default_pg")

    def group(self, members, description="undefined"):
        group = Group(str(len(self.groups)), description, self.backend, tuple(members))
        self.groups.append(group)
        for rank in group.members:
            self[rank].group_ids[group] = len(self[rank].group_ids) + 1
        return group

    def together(self, op, group, at, done=None, but=(), **details):
        for rank in group.members:
            if rank not in but:
                self[rank].call(op, group, at, done, **details)

    def warm_up(self):
        for at in (1, 2, 3):
            self.together("all_reduce", self.world, at, at + 0.01)
        return self

    def job(self, now=100, without=(), timeout=600):
        ranks = {p.rank: p.evidence(now, timeout) for p in self if p.rank not in without}
        return Job(len(self), ranks)

    def verdict(self, **options):
        return diagnose(self.job(**options))
