"""One seed gives one program, one fault in it, its evidence, and the right answer."""

import signal
from dataclasses import dataclass, field, replace
from math import inf as NEVER
from random import Random

from tests.simulator.evidence import record
from tests.simulator.machine import Machine
from tests.simulator.programs import END, HANG, REDUCING, ROOTED, SYNC, WAIT, Call, random_program

NEEDS_ALL = ("all_reduce", "all_gather", "reduce_scatter", "barrier")


class DoesNotFit(Exception):
    """The program has no place for the fault."""


@dataclass
class Case:
    random: Random
    queued: bool
    has_status: bool
    program: object
    rank: int  # the one with the fault
    place: int = 0  # of the fault, in that rank's instructions
    deaths: dict = field(default_factory=dict)
    machine: Machine | None = None
    seen_at: float | None = None

    @property
    def own(self):
        return self.program.ranks[self.rank]

    def pick(self, suits=lambda call: True):
        """One of the rank's calls after the opening barrier, and before the closing one."""
        calls = [item for item in self.program.calls_of(self.rank)[1:-1] if suits(item[1])]
        if not calls:
            raise DoesNotFit
        self.place, call = self.random.choice(calls)
        return call

    def members(self, call):
        return self.program.groups[call.group]

    def is_watched(self, call):
        """Whether the backend tells how far the call's group has come."""
        calls = (other for _, other in self.program.calls_of(self.rank))
        mixed = any(other.is_transfer and other.group == call.group for other in calls)
        return not self.queued or (self.has_status and not mixed)

    def run(self, never_ends=(), roots_wait=False):
        self.machine = Machine(self.program, self.queued, self.random, never_ends, roots_wait)
        return self.machine

    def evidence(self):
        random, machine = self.random, self.machine
        works = machine.hosts[self.rank].works
        earlier = sum(isinstance(step, Call) for step in self.own[: self.place])
        # The ring wraps, and still holds the fault with a few calls before it.
        fault_at = works[max(min(earlier, len(works)) - 8, 0)].issued
        since = max(sum(w.issued >= fault_at for w in host.works) for host in machine.hosts)
        return record(
            machine,
            random,
            self.seen_at or machine.last_event + 60,
            ring=max(since if self.place else 0, random.choice([16, 64, 10_000])),
            has_status=self.has_status,
            deaths=self.deaths,
            until_the_end=self.seen_at is None and random.random() < 0.5,
        )


def healthy(case):
    if case.random.random() < 0.3:
        case.pick()
        case.own.insert(case.place, 100.0)  # a checkpoint
        case.place = 0
        case.run()
    else:
        case.seen_at = case.random.uniform(0.1, 1.5) * case.run().last_event
    return "healthy", []


def slow(case):
    """One rank takes twice as long over every step."""
    call = case.pick(lambda call: not call.is_transfer)
    if case.queued:
        raise DoesNotFit
    case.own[:] = [
        part
        for step in case.own
        for part in ([0.7, step] if getattr(step, "line", 0) == call.line else [step])
    ]
    case.place = 1
    case.run()
    return "slow", [case.rank]


def straggler(case):
    case.pick()
    case.own.insert(case.place, HANG)
    case.place = 0
    case.run()
    return "straggler", [case.rank]


def crash(case):
    case.pick()
    case.own.insert(case.place, END)
    deaths = [(1, "ValueError: bad batch"), (-signal.SIGKILL, None), (-signal.SIGSEGV, None)]
    case.deaths[case.rank], case.place = case.random.choice(deaths), 0
    case.run()
    return "crash", [case.rank]


def exited(case):
    case.pick()
    case.own[case.place :] = [WAIT, SYNC, END]
    case.place = 0
    if not case.run().has_reached(case.rank, END):
        raise DoesNotFit
    return "exited", [case.rank]


def mismatch(case):
    call = case.pick(lambda call: not call.is_transfer and call.op != "barrier")
    members = case.members(call)
    changes = [{"op": "barrier", "peer": -1, "reduce_op": None}, {"dtype": "int32"}]
    if call.op in ROOTED:
        changes.append({"peer": members[members.index(call.peer) - 1]})
    if call.op in REDUCING:
        changes.append({"reduce_op": "max"})
    if call.op in ("all_reduce", "all_gather", "broadcast", "reduce", "reduce_scatter"):
        changes.append({"numel": call.numel * 2, "numel_out": call.numel_out * 2})
    if call.splits:
        sent = tuple(count + 1 for count in call.splits[0])
        changes.append({"numel": sum(sent), "splits": (sent, call.splits[1])})
    change = case.random.choice(changes)
    case.own[case.place] = replace(call, **change)
    _require_everyone_in(case.run(), case.own[case.place], case.rank, members)
    # Of two ranks, only one that disagrees with itself stands out.
    return "mismatch", [case.rank] if len(members) > 2 or "splits" in change else []


def divergence(case):
    """In a run of look-alike calls, the rank skips or adds one."""
    case.pick()
    if len(case.program.ranks) < 3:
        raise DoesNotFit
    steps, lines = case.random.randint(5, 30), range(200, 200 + case.random.randint(2, 4))
    skips = case.random.random() < 0.5
    for rank, own in enumerate(case.program.ranks):
        loop = [Call("all_reduce", 0, line, reduce_op="sum") for line in [*lines] * steps]
        if rank == case.rank:
            at = case.random.randrange(len(lines), len(loop) - 2 * len(lines))
            loop[at : at + 1] = [] if skips else [replace(loop[at], line=300), loop[at]]
            case.place = len(own) - 3
        own[-3:-3] = loop
    kind = "mismatch"
    if case.random.random() < 0.5:
        for own in case.program.ranks:
            del own[-3]  # with no closing barrier, no pair of calls differs
        kind = "exited" if skips else kind
    case.run()
    return kind, [case.rank]


def deadlock(case):
    """The rank swaps two calls that belong to different sequences."""
    first = case.pick(lambda call: not call.overlaps)
    place, second = next(item for item in case.program.calls_of(case.rank) if item[0] > case.place)
    if first.group == second.group and not (first.is_transfer or second.is_transfer):
        raise DoesNotFit
    case.own[case.place], case.own[place] = second, first
    waits_for = {host.rank: _blockers(host) for host in case.run(roots_wait=True).hosts}
    for _ in waits_for:
        for blockers in waits_for.values():
            blockers.update(*(waits_for[rank] for rank in list(blockers)))
    stuck = [rank for rank, them in waits_for.items() if rank in them]
    cycle = [r for r in stuck if all(r in waits_for[other] for other in waits_for[r])]
    if not cycle:
        raise DoesNotFit
    return "deadlock", cycle


def device(case):
    call = case.pick(lambda call: call.op in NEEDS_ALL and case.is_watched(call))
    if not case.queued:
        raise DoesNotFit
    case.run(never_ends=[call])
    return "device", [case.rank]


def transport(case):
    call = case.pick(lambda call: call.op in NEEDS_ALL)
    calls = (step for own in case.program.ranks for step in own if isinstance(step, Call))
    if case.queued and (not case.has_status or any(other.is_transfer for other in calls)):
        raise DoesNotFit  # any call that nothing reports on might be the one that hangs
    (work,) = (work for work in case.run().hosts[case.rank].works if work.call is call)
    case.run(never_ends=[partner.call for partner in work.partners.values()])
    return "transport", []


def _require_everyone_in(machine, call, rank, members):
    works = [work for work in machine.hosts[rank].works if work.call is call]
    if not works or len(works[0].partners) < len(members):
        raise DoesNotFit


def _blockers(host):
    """The ranks that have yet to start what this rank is truly blocked in."""
    running = (w for w in host.works if w.started < NEVER and w.ended == NEVER)
    return {
        rank
        for work in running
        for rank in work.needs
        if rank not in work.partners or work.partners[rank].started == NEVER
    }


FAULTS = (healthy, healthy, slow, straggler, straggler, crash, exited, mismatch, mismatch)
FAULTS += (divergence, deadlock, device, transport)


def make_case(seed):
    """The evidence, the right kind and culprits, and the case behind them."""
    random, fault = Random(seed), FAULTS[seed % len(FAULTS)]
    while True:
        program = random_program(random, 25 if fault is slow else random.choice([2, 3, 5, 8, 24]))
        queued, has_status = random.random() < 0.5, random.random() < 0.7
        case = Case(random, queued, has_status, program, random.randrange(len(program.ranks)))
        try:
            answer = fault(case)
        except DoesNotFit:
            continue
        return case.evidence(), answer, case
