"""The wait-for graph of a job at one moment, and where its chains end."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from ncclwatch.diagnosis.call_waits import call_waits
from ncclwatch.diagnosis.components import dead_ends, reachable
from ncclwatch.diagnosis.positions import Positions
from ncclwatch.diagnosis.setup_waits import setup_waits
from ncclwatch.diagnosis.standing import Standing
from ncclwatch.diagnosis.wait import Wait
from ncclwatch.model.job import Job
from ncclwatch.model.verdict import Stall

# A rank points to the set that holds up its call, and the set points to its ranks.
Node = int | frozenset[int]


class WaitGraph:
    """
    Attributes:
        waits: Every wait, however short.
        stalled: The waits that have passed their threshold, longest first.
        chain: The waits that lead from those to their causes.
        sinks: Ranks that hold others up and wait for nobody, each with a wait for it.
        cycles: Sets of ranks that wait only for each other.
        unexplained: Waits in the chain that no rank accounts for.
    """

    def __init__(
        self,
        job: Job,
        offsets: dict[str, float],
        moment: float | None = None,
        patience: float = float("inf"),
    ) -> None:
        """`moment` defaults to the latest known, and `patience` lowers every threshold."""
        self.job = job
        # Without a complete record a rank's position is unknown, and it could look behind.
        self.standings = {
            number: Standing(rank, offsets[rank.host], moment)
            for number, rank in job.ranks.items()
            if rank.recording_ended is None and not rank.damaged_records
        }
        self.waits = [
            *call_waits(Positions(self.standings)),
            *setup_waits(self.standings, job.world_size),
        ]
        overdue = (w for w in self.waits if w.seconds >= min(w.threshold, patience) and w.can_stall)
        self.stalled = sorted(overdue, key=lambda wait: -wait.seconds)
        # Half the threshold tells a settled state from a passing one.
        self.settled = min([patience, *(wait.threshold for wait in self.stalled)]) / 2
        self.chain: list[Wait] = []
        self.sinks: dict[int, Wait] = {}
        self.cycles: list[list[int]] = []
        self.unexplained: list[Wait] = []
        if self.stalled:
            self._keep_lasting_waits()
            self._find_chain_ends()

    @property
    def stall(self) -> Stall | None:
        """None also while a stall is unwinding, or is only a harmless cycle of async calls."""
        if not (self.sinks or self.cycles or self.unexplained):
            return None
        longest = self.stalled[0]
        rank = longest.waiter.rank
        ongoing = rank.ending is None and longest.waiter.is_past(rank.observed_at)
        began_at = longest.since + longest.waiter.offset
        return Stall(began_at, longest.seconds, longest.timeout, ongoing)

    def _keep_lasting_waits(self) -> None:
        """A young wait is only part of the hang where it leads to a rank that stands still."""
        waiting_for: dict[Node, list[Node]] = defaultdict(list)
        for wait in self.waits:
            if wait.holders not in waiting_for:
                for holder in wait.holders:
                    waiting_for[holder].append(wait.holders)
            waiting_for[wait.holders].append(wait.rank)
        still = (n for n, s in self.standings.items() if s.at - s.active_at >= self.settled)
        starts: list[Node] = list(still)
        leads_to_still = set(reachable(starts, lambda node: waiting_for.get(node, ())))
        narrowed = cache(lambda holders: frozenset(r for r in holders if r in leads_to_still))

        self.waits_of: dict[int, list[Wait]] = defaultdict(list)
        for wait in self.waits:
            if wait.seconds < self.settled:
                wait.holders = narrowed(wait.holders)
            if wait.holders or wait.seconds >= self.settled:
                self.waits_of[wait.rank].append(wait)

    def _successors(self, node: Node) -> Iterable[Node]:
        if isinstance(node, frozenset):
            return node
        return [wait.holders for wait in self.waits_of.get(node, ()) if wait.holders]

    def _find_chain_ends(self) -> None:
        starts: list[Node] = [wait.holders for wait in self.stalled if wait.holders]
        reached = [node for node in reachable(starts, self._successors) if isinstance(node, int)]
        onward = (wait for rank in reached for wait in self.waits_of.get(rank, ()))
        self.chain = list(dict.fromkeys([*self.stalled, *onward]))
        self.unexplained = [wait for wait in self.chain if not wait.holders]
        self.wait_for = _longest_wait_for_each(self.chain)
        for component in dead_ends(starts, self._successors):
            ranks = sorted(node for node in component if isinstance(node, int))
            if len(ranks) > 1:
                self._judge_cycle(ranks)
            elif not self.waits_of.get(ranks[0]):
                self._judge_sink(ranks[0])

    def _judge_cycle(self, ranks: list[int]) -> None:
        """A rank that only left a call open is free to move, so a cycle through it is no cycle."""
        hard = [wait for rank in ranks for wait in self.waits_of[rank] if not wait.soft]
        free = set(ranks) - {wait.rank for wait in hard}
        needed = _longest_wait_for_each([wait for wait in hard if wait.seconds >= self.settled])
        for rank in free & needed.keys():
            self.wait_for[rank] = needed[rank]
            self._judge_sink(rank)
        if hard and not free:
            self.cycles.append(ranks)

    def _judge_sink(self, rank: int) -> None:
        standing, wait = self.standings[rank], self.wait_for[rank]
        out_of_date = standing.at < wait.since + min(self.settled, wait.seconds / 2)
        if out_of_date and not standing.dead:
            wait.unseen |= {rank}
            self.unexplained.append(wait)
        # A rank fresh out of a long wait of its own has not had the time to arrive.
        elif standing.dead or standing.at - standing.released_at(self.settled) >= self.settled:
            self.sinks[rank] = wait


def _longest_wait_for_each(waits: list[Wait]) -> dict[int, Wait]:
    longest: dict[frozenset[int], Wait] = {}
    for wait in sorted(waits, key=lambda wait: -wait.seconds):
        longest.setdefault(wait.holders, wait)
    return {rank: wait for holders, wait in reversed(longest.items()) for rank in holders}
