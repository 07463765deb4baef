"""Random programs that cannot hang: each rank plays its part in one global order of events."""

from dataclasses import dataclass, replace
from itertools import pairwise

ROOTED = ("broadcast", "reduce", "gather", "scatter")
REDUCING = ("all_reduce", "reduce", "reduce_scatter")
COLLECTIVES = (
    *ROOTED,
    *["all_reduce"] * 3,
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "barrier",
)


@dataclass(frozen=True, eq=False)
class Call:
    op: str
    group: int
    line: int
    numel: int = 1
    numel_out: int = 1
    dtype: str | None = "float32"
    peer: int = -1
    reduce_op: str | None = None
    splits: tuple | None = None
    overlaps: bool = False  # it is waited for at the next `WAIT`

    @property
    def is_transfer(self):
        return self.op in ("send", "recv")


# The other instructions. A number is that many seconds of work on the host.
WAIT, SYNC, HANG, END = "wait", "sync", "hang", "end"


@dataclass
class Program:
    groups: list[tuple[int, ...]]  # the first is the world
    ranks: list[list]  # each rank's instructions

    def calls_of(self, rank):
        return [(at, step) for at, step in enumerate(self.ranks[rank]) if isinstance(step, Call)]


def random_program(random, steps):
    size = random.choice([2, 3, 4, 4, 6, 8, 12])
    groups = [tuple(range(size))]
    layouts = [[0]]  # each is one parallel dimension, as the groups that split the world
    for width in random.sample([2, 2, 3, 4], random.randint(0, 3)):
        if size % width == 0:
            order = random.sample(range(size), size)
            parts = [tuple(sorted(order[n : n + width])) for n in range(0, size, width)]
            layouts.append(list(range(len(groups), len(groups) + len(parts))))
            groups += parts

    step = [[] for _ in range(size)]
    for line in range(10, 10 * random.randint(3, 8), 10):
        make = random.choice([_collective] * 5 + [_pipeline, _exchange])
        seed, work = random.random(), random.uniform(0.001, 0.05)
        for group in random.choice(layouts):
            for rank, part in make(type(random)(seed), group, groups[group], line).items():
                step[rank] += [work, *part]
    barrier = Call("barrier", 0, 1, 0, 0, None)
    tail = [WAIT, SYNC] if random.random() < 0.7 else [WAIT]
    ranks = [[barrier, SYNC, *(own + tail) * steps, replace(barrier, line=2), SYNC] for own in step]
    return Program(groups, [[*map(_own_copy, own), END] for own in ranks])


def _own_copy(step):
    return replace(step) if isinstance(step, Call) else step


def _collective(random, group, members, line):
    op, numel, count = random.choice(COLLECTIVES), random.choice([1, 1, 64]), len(members)
    root = random.choice(members) if op in ROOTED else -1
    overlaps, branches = random.random() < 0.2, random.random() < 0.5
    routed = [[random.randint(0, 5) for _ in members] for _ in members]
    parts = {}
    for place, rank in enumerate(members):
        whole = numel * count if root in (rank, -1) else 0
        sent, received = tuple(routed[place]), tuple(row[place] for row in routed)
        sizes = {
            "all_gather": (numel, whole),
            "gather": (numel, whole),
            "reduce_scatter": (whole, numel),
            "scatter": (whole, numel),
            "all_to_all": (sum(sent), sum(received)),
            "barrier": (0, 0),
        }.get(op, (numel, numel))
        call = Call(op, group, line + (branches and rank == root), *sizes, peer=root)
        call = replace(call, reduce_op="sum" if op in REDUCING else None, overlaps=overlaps)
        call = replace(call, splits=(sent, received) if op == "all_to_all" else None)
        parts[rank] = [replace(call, dtype=None) if op == "barrier" else call]
    return parts


def _pipeline(random, group, members, line):
    stages = random.sample(members, len(members))
    parts = {rank: [] for rank in members}
    for sender, receiver in pairwise(stages):
        parts[sender].append(Call("send", group, line + 1, peer=receiver))
        parts[receiver].append(Call("recv", group, line, peer=sender))
    return parts


def _exchange(_, group, members, line):
    return {
        rank: [
            Call("send", group, line, peer=members[place - 1], overlaps=True),
            Call("recv", group, line, peer=members[(place + 1) % len(members)], overlaps=True),
            WAIT,
        ]
        for place, rank in enumerate(members)
    }
