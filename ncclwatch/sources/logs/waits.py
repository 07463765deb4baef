"""Turn the timeouts in a log into calls."""

from collections import defaultdict
from dataclasses import replace

from ncclwatch.model.frames import Stack
from ncclwatch.model.groups import Group, Membership, Progress
from ncclwatch.model.ops import NO_PEER, OPS, Role, op_named
from ncclwatch.model.symptoms import is_echo
from ncclwatch.sources.logs.facts import STUCK_WATCHDOG, Attempt, Error, Said, Work
from ncclwatch.sources.logs.groups import LoggedGroup, groups_of, infer_members
from ncclwatch.sources.logs.silence import ranks_in_view, telling_silence
from ncclwatch.sources.sketch import Sketch, dtype_code
from ncclwatch.sources.stacks import call_in

# Stands in where a message does not say how long the rank waited.
UNSTATED_SECONDS = 60.0
TIMED_OUT = "NCCL's timeout"


class LoggedWaits:
    """
    Attributes:
        sketches: Each rank's calls, which all fail at `failed_at`.
        silent: The ranks that are taken not to have been waiting.
    """

    def __init__(self, attempt: Attempt, ranks: dict[int, Said], rest: Said, at: float) -> None:
        self.ranks, self.failed_at = ranks, at
        self.sketches: dict[int, Sketch] = defaultdict(Sketch)
        groups, self.loose = groups_of(ranks)
        self.in_view = ranks_in_view(attempt, ranks)
        stated = max(attempt.world_size, *(g.stated_size for g in groups if g.name.is_world), 0)
        self.world_size = max(stated, max({*self.in_view, *attempt.named_absent}, default=-1) + 1)
        self.is_size_stated = bool(stated)
        is_known = bool(stated or attempt.killed_pids) and not attempt.is_folded
        for group in groups:
            group.members = infer_members(group, self.world_size if is_known else None)
            self.world_size = max(self.world_size, max(group.members, default=0) + 1)

        errors = [error for said in (*ranks.values(), rest) for error in said.errors]
        works = [work for said in ranks.values() for work in said.works]
        self.longest = max([0, *(w.seconds or 0 for w in works), *(e.seconds or 0 for e in errors)])
        has_timeout = any(work.seconds for work in works) or any(
            e.seconds is not None for e in errors
        )
        waiting = {rank for rank, said in ranks.items() if _is_waiting(said)}
        self.silent = set(attempt.named_absent) - waiting
        strays = rest.works or any(error.seconds for error in rest.errors)
        if has_timeout and not self.silent and not strays and not attempt.is_folded:
            scopes = [range(self.world_size)], [group.members for group in groups]
            for scope in scopes:
                found = (telling_silence(members, waiting, self.in_view) for members in scope)
                self.silent = self.silent or set().union(*found)
        for group in groups:
            self._add_group(group)
        if has_timeout:
            self._add_unnumbered({rank for rank in waiting if not self.sketches[rank].rows})

    def _add_group(self, logged: LoggedGroup) -> None:
        name, members = logged.name, logged.members
        group = Group(name.name, name.description or "undefined", "nccl", members)
        works = [work for own in logged.works.values() for work in own]
        oldest = min(
            (w.seq or 1 for w in works if op_named(w.op).role is Role.COLLECTIVE), default=1
        )
        for rank in {*logged.works, *(r for r in members if r in self.silent or r in self.ranks)}:
            said, own = self.ranks.get(rank, Said()), logged.works.get(rank, [])
            counters = [one for one in said.counters if one.group.name == name.name][-1:]
            if not own and not counters and rank not in self.silent and not _is_waiting(said):
                continue
            seqs = [work.seq or 1 for work in own if op_named(work.op).role is Role.COLLECTIVE]
            usable = counters if len(seqs) == len(own) else []  # sends and receives overwrite them
            issued = max([*seqs, *(one.enqueued for one in usable)], default=oldest - 1)
            done = min(seqs) - 1 if seqs else min([issued, *(one.completed for one in usable)])
            timeout = next((work.timeout for work in own), None)
            membership = Membership(group, timeout, Progress.QUEUE, issued, finished_seq=done)
            self.sketches[rank].join(membership)
            for work in sorted(own, key=lambda work: work.seq or 0):
                self._add_work(rank, group, work)
            if not own and done < issued:
                self._add_wait(rank, group, self.longest, None, op="", seq=done + 1)
        if not members:  # whoever they are, the ranks that stand still are behind them
            self._add_unnumbered(set(logged.works) if self.silent else set())

    def _add_work(self, rank: int, group: Group, work: Work) -> None:
        op, sizes = op_named(work.op), (work.numel_in, work.numel_out)
        fields = {"seq": work.seq or 0, "dtype": dtype_code(work.dtype)}
        if op.role is not Role.COLLECTIVE:
            if len(group.members) != 2:
                self.loose.setdefault(rank, work)
                return
            # Its number counts sends and receives together, so it pairs with nothing.
            fields |= {"peer": sum(group.members) - rank, "seq": 1}
        fields["numel_in"], fields["numel_out"] = sizes[::-1] if op.name == "scatter" else sizes
        error = TIMED_OUT if work.seconds else None
        self._add_wait(rank, group, work.seconds, error, op=work.op, stack=work.stack, **fields)

    def _add_unnumbered(self, waiters: set[int]) -> None:
        """Ranks that wait in a call of which the log gives no group or number."""
        group = Group("?", "undefined", "unknown", tuple(sorted(waiters | self.silent)))
        for rank in group.members if waiters else ():
            self.sketches[rank].join(Membership(group, None, Progress.HOST, is_numbered=False))
        for rank in waiters:
            said = self.ranks[rank]
            work, error = self.loose.get(rank) or next(iter(said.works), None), _echo(said)
            op = op_named(work.op) if work else call_in(error.stack if error else ()) or OPS[0]
            seconds = work.seconds if work else error and error.seconds
            text = TIMED_OUT if work else error.text if error else None
            name = op.name if op.role is Role.COLLECTIVE else ""
            self._add_wait(rank, group, seconds or self.longest, text, op=name, peer=NO_PEER)

    def _add_wait(
        self,
        rank: int,
        group: Group,
        seconds: float | None,
        error: str | None,
        op: str,
        stack: Stack = (),
        **fields: int,
    ) -> None:
        said, sketch = self.ranks[rank], self.sketches[rank]
        stack = stack or next((e.stack for e in said.errors if e.stack and is_echo(e.text)), ())
        since = self.failed_at - (seconds or UNSTATED_SECONDS)
        failure = (self.failed_at, error) if error else None
        sketch.add_wait(op_named(op), group, since, failure, stack=stack, **fields)
        if (membership := sketch.memberships[group]).timeout is None:
            sketch.join(replace(membership, timeout=seconds or None))


def _echo(said: Said) -> Error | None:
    echoes = [
        error for error in said.errors if is_echo(error.text) and error.text != STUCK_WATCHDOG
    ]
    return max(echoes, key=lambda error: (bool(error.stack), bool(error.seconds)), default=None)


def _is_waiting(said: Said) -> bool:
    behind = any(one.failed or one.completed < one.enqueued for one in said.counters)
    return bool(said.works or behind or _echo(said))
