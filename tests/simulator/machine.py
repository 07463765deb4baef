"""Work out when each call is issued, starts and ends. `NEVER` is a time that never comes."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from math import inf as NEVER

from tests.simulator.programs import END, HANG, SYNC, WAIT, Call

LATENCY = 0.0005


@dataclass(eq=False)
class Work:
    rank: int
    call: Call
    issued: float
    after: list  # the work on the rank's device that it is queued behind
    partners: dict  # by rank: the calls that the backend pairs it with
    needs: tuple  # the ranks that must have started theirs before it can end
    started: float = NEVER
    ended: float = NEVER
    awaited: float = NEVER  # when the host turned to wait for it
    overlap: int = 0  # the calls that it issued in between


@dataclass
class Host:
    rank: int
    instructions: list
    clock: float = 0.0
    next: int = 0
    works: list = field(default_factory=list)
    unawaited: list = field(default_factory=list)
    depends_on: list = field(default_factory=list)  # all that it has waited for since it blocked
    last_on_stream: dict = field(default_factory=dict)

    @property
    def at(self):
        return self.instructions[self.next]


class Machine:
    """Gloo blocks the host in each wait. NCCL only orders its streams, and blocks at `SYNC`."""

    def __init__(self, program, queued, random, never_ends, roots_wait):
        self.program, self.queued, self.random = program, queued, random
        self.never_ends = never_ends
        self.roots_run_ahead = not roots_wait and random.random() < 0.5
        self.hosts = [Host(rank, own) for rank, own in enumerate(program.ranks)]
        self.counts, self.meetings, self.open = Counter(), defaultdict(dict), []
        while any([*map(self._run_host, self.hosts), self._run_work()]):
            pass

    def has_reached(self, rank, instruction):
        host = self.hosts[rank]
        return host.at == instruction and (self.queued or not host.depends_on)

    @property
    def last_event(self):
        ends = (work.ended for host in self.hosts for work in host.works if work.ended < NEVER)
        return max(*(host.clock for host in self.hosts), *ends)

    def _run_host(self, host):
        began = host.next, len(host.unawaited)
        while True:
            if not self.queued or host.at == SYNC:
                ends = [work.ended for work in host.depends_on]
                if NEVER in ends:
                    break
                host.clock, host.depends_on = max([host.clock, *ends]), []
            if host.at in (HANG, END):
                break
            if isinstance(host.at, Call):
                self._issue(host, host.at)
            elif host.at == WAIT:
                if host.unawaited:  # one at a time, since Gloo blocks in each
                    self._await(host, host.unawaited.pop(0))
                    continue
            elif host.at != SYNC:
                host.clock += host.at * self.random.uniform(0.8, 1.2)
            host.next += 1
        return (host.next, len(host.unawaited)) != began

    def _issue(self, host, call):
        members, me = self.program.groups[call.group], host.rank
        if call.is_transfer:
            members = (me, call.peer) if call.op == "send" else (call.peer, me)
        stream = call.group, members, call.is_transfer
        self.counts[me, stream] += 1
        partners = self.meetings[stream, self.counts[me, stream]]
        if self.roots_run_ahead and call.op in ("broadcast", "scatter"):
            members = (me, call.peer)
        elif self.roots_run_ahead and call.op in ("reduce", "gather") and call.peer != me:
            members = (me,)
        earlier = [*host.depends_on, *host.last_on_stream.get(stream, ())] if self.queued else []
        host.clock += 0.0001
        work = partners[me] = Work(me, call, host.clock, earlier, partners, members)
        host.last_on_stream[stream] = [work]
        host.works.append(work)
        self.open.append(work)
        if call.overlaps:
            host.unawaited.append(work)
        else:
            self._await(host, work)

    def _await(self, host, work):
        work.awaited, work.overlap = host.clock, host.works[::-1].index(work)
        host.depends_on = [*(w for w in host.depends_on if w not in work.after), work]

    def _run_work(self):
        changed = False
        for work in self.open:
            if work.started == NEVER:
                work.started = max([work.issued, *(earlier.ended for earlier in work.after)])
                changed |= work.started < NEVER
            if all(rank in work.partners for rank in work.needs):
                needed = [work.partners[rank] for rank in work.needs]
                if work.call not in self.never_ends and all(fit(work, one) for one in needed):
                    work.ended = max(one.started for one in needed) + LATENCY
                    changed |= work.ended < NEVER
        self.open = [work for work in self.open if work.ended == NEVER]
        return changed


def fit(work, partner):
    """Whether the backend can finish the pair. It does not look at dtypes or reduce ops."""
    one, other = work.call, partner.call
    if one.is_transfer:
        return True
    same_size = one.op not in ("all_reduce", "broadcast", "reduce") or one.numel == other.numel
    return (one.op, one.peer) == (other.op, other.peer) and same_size
