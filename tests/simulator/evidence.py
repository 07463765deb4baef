"""What ncclwatch would have recorded of a run: skewed, wrapped, and as blind as the backend is."""

import math
import signal
from math import inf as NEVER

from ncclwatch.model.calls import INIT, SetupCall
from ncclwatch.model.ops import Awaited, State
from ncclwatch.model.process import Ending
from tests.simulator.programs import END
from tests.synthetic import Script, stack_at

TIMEOUT, POLL_SECONDS = 600, 0.2
TIMED_OUT = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 600000ms"
PEER_GONE = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"


def record(machine, random, now, *, ring, has_status, deaths, until_the_end):
    """`deaths` has the exit code and the exception of each rank whose `END` is not a clean one."""
    script = Script(len(machine.hosts), "nccl" if machine.queued else "gloo")
    groups = [script.world, *map(script.group, machine.program.groups[1:])]
    per_host = random.choice([1, 2, 4, 64])
    skews = [random.uniform(-600, 600) for _ in script]
    ends = {
        host.rank: (host.clock + 0.01, *deaths.get(host.rank, (0, None)))
        for host in machine.hosts
        if machine.has_reached(host.rank, END) and host.clock + 0.01 < now
    }
    failed = {}
    if until_the_end:
        failed = _bring_down(machine, ends, random)
        now = max([now, *(at + 1 for at, _, _ in ends.values())])

    for process, host in zip(script, machine.hosts, strict=True):
        node = host.rank // per_host
        process.host, process.skew = f"node{node}", skews[node]
        # NCCL's init_process_group lets each rank through on its own.
        joined_at = process.clock(-random.uniform(0, 0.5 if machine.queued else 0.005))
        process.fields["setup_calls"] = [SetupCall(INIT, (), TIMEOUT, (), joined_at - 1, joined_at)]
        last = ends[host.rank][0] if host.rank in ends else now
        works = [work for work in host.works if work.issued <= last]
        blind = {work.call.group for work in works if work.call.is_transfer or not has_status}
        for work in works:
            row = _write(process, groups, work, failed.get(work))
            if machine.queued:
                _as_polled(row, process, work, last, work.call.group in blind)
            elif work not in failed:
                _as_awaited(row, process, work, last)
            if work.awaited > last:
                row["awaited"] = Awaited.NOT_YET
            elif work.overlap:
                row |= {"awaited": Awaited.LATER, "overlap": work.overlap}
        _wrap(process, ring)
        if host.rank in ends:
            process.fields |= _ended(process, *ends[host.rank])
    return script.job(now, timeout=TIMEOUT)


def _bring_down(machine, ends, random):
    """The first waiter times out or loses a peer, and then the launcher ends everyone else."""
    waiting = [work for work in machine.open if work.rank not in ends]
    if not machine.queued:
        waiting = [work for work in waiting if work.awaited < NEVER]
    failures = {work: (work.issued + TIMEOUT, TIMED_OUT) for work in waiting}
    for work in waiting if not machine.queued else ():
        if gone := [ends[rank][0] for rank in work.needs if rank in ends]:
            failures[work] = max(min(gone), work.awaited) + 0.002, PEER_GONE
    deaths = [at for at, code, _ in ends.values() if code]
    first = min([*deaths, *(at + 0.01 for at, _ in failures.values())], default=NEVER)
    if first == NEVER:
        return {}
    swept_at = first + random.uniform(0.06, 2)
    failures = {work: failure for work, failure in failures.items() if failure[0] < swept_at}
    for work, (at, error) in sorted(failures.items(), key=lambda item: item[1]):
        how = (-signal.SIGABRT, None) if machine.queued else (1, error)
        ends.setdefault(work.rank, (at + 0.01, *how))
    for host in machine.hosts:
        if ends.get(host.rank, (NEVER,))[0] > swept_at + 0.01:
            ends[host.rank] = swept_at, -signal.SIGTERM, None
    return {} if machine.queued else failures


def _write(process, groups, work, failure):
    call = work.call
    details = {name: getattr(call, name) for name in ("numel", "numel_out", "dtype", "peer")}
    details |= {"reduce_op": call.reduce_op, "stack": stack_at("step", call.line)}
    details |= {"splits": call.splits} if call.splits else {}
    details |= {"done": failure[0], "error": failure[1]} if failure else {}
    return process.call(call.op, groups[call.group], work.issued, **details)


def _as_awaited(row, process, work, last):
    ended = max(work.ended, work.awaited)
    row["blocked_ns"] = process.ns(work.awaited) if work.awaited <= last else 0
    row["finished_ns"] = process.ns(ended) if ended <= last else 0
    waiting = State.PENDING if work.awaited <= last else State.UNKNOWN
    row["state"] = State.FINISHED if ended <= last else waiting


def _as_polled(row, process, work, last, is_blind):
    phase = process.rank * 0.037 % POLL_SECONDS
    if is_blind:
        row["state"] = State.UNKNOWN
    elif work.ended <= last:
        seen = math.ceil((work.ended - phase) / POLL_SECONDS) * POLL_SECONDS + phase
        if seen <= last:
            row |= {"state": State.FINISHED, "finished_ns": process.ns(seen)}


def _wrap(process, ring):
    def lane(row):
        return row["group"], (row["op"], row["peer"]) if process.is_transfer(row) else None

    latest = {lane(row): row["index"] for row in process.rows}
    process.rows = [
        row
        for row in process.rows
        if row["index"] > len(process.rows) - ring
        or latest[lane(row)] == row["index"]
        or (row["blocked_ns"] and not row["finished_ns"])
    ]


def _ended(process, at, code, exception):
    at = process.clock(at)
    stack = stack_at("step", 5) if exception or code == -signal.SIGSEGV else ()
    ending = Ending(at if code >= 0 else None, exception, stack, at + 0.001, code)
    return {"ending": ending, "heartbeat_at": at, "device_read_at": at}
