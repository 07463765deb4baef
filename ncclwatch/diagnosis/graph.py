"""The wait-for graph of a scene, and where its chains end."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache

from ncclwatch.diagnosis.alignment import counts_alike
from ncclwatch.diagnosis.components import dead_ends, reachable
from ncclwatch.diagnosis.scene import Scene
from ncclwatch.diagnosis.threads import is_free
from ncclwatch.diagnosis.wait import Wait
from ncclwatch.model.lanes import LaneKey
from ncclwatch.model.verdict import Stall

# A rank points to the set that holds up its call, and the set points to its ranks.
Node = int | frozenset[int]
Cycle = dict[int, list[Wait]]  # the waits that bind each of its ranks


class WaitGraph:
    """
    Attributes:
        stalled: The waits that have passed their threshold, longest first.
        chain: The waits that lead from those to their causes.
        sinks: Ranks that hold others up and wait for nobody, each with a wait for it.
        cycles: Sets of ranks that wait only for each other.
        unexplained: Waits in the chain that no rank accounts for.
    """

    def __init__(self, scene: Scene, patience: float = float("inf")) -> None:
        """`patience` lowers every threshold."""
        self.scene, self.job, self.standings = scene, scene.job, scene.standings
        overdue = (w for w in scene.waits if w.can_stall and w.is_overdue(patience))
        thresholds = [wait.threshold for wait in overdue]
        # Half the threshold tells a settled state from a passing one.
        self.settled = min([patience, *thresholds]) / 2
        self.waits = [Wait(**vars(wait)) for wait in scene.waits] if thresholds else []
        self.stalled = [w for w in self.waits if w.can_stall and w.is_overdue(patience)]
        self.stalled.sort(key=lambda wait: -wait.seconds)
        self.sinks: dict[int, Wait] = {}
        self.cycles: list[Cycle] = []
        self._keep_lasting_waits()
        self._find_chain_ends()

    @property
    def stall(self) -> Stall | None:
        """None also while a stall is unwinding, or is only a harmless cycle of async calls."""
        return self.stalled[0].as_stall() if self.sinks or self.cycles or self.unexplained else None

    def leading_to(self, ranks: Iterable[int]) -> list[Wait]:
        """The waits in the chain that those ranks hold up, directly or through others."""
        reached = _upstream(self.chain, ranks)
        return [wait for wait in self.chain if wait.holders in reached]

    def calls_that_all_entered(self) -> dict[tuple[LaneKey, int], list[Wait]]:
        """The waits that no member holds up, by lane and number."""
        calls: dict[tuple[LaneKey, int], list[Wait]] = defaultdict(list)
        for wait in self.unexplained:
            if wait.lane and wait.confirmed and wait.lane.members:
                calls[wait.lane, wait.seq].append(wait)
        parts = self.scene.positions.parts
        # Where the numbers were only guessed to line up, the calls were not compared.
        return {at: waits for at, waits in calls.items() if counts_alike(at[0], parts[at[0]])}

    def _keep_lasting_waits(self) -> None:
        """A young wait is only part of the hang where it leads to a rank that stands still."""
        self.waits_of: dict[int, list[Wait]] = defaultdict(list)
        if not self.waits:
            return
        still = (n for n, s in self.standings.items() if s.idle_seconds >= self.settled)
        leads_to_still = _upstream(self.waits, still)
        narrowed = cache(lambda holders: frozenset(r for r in holders if r in leads_to_still))
        for wait in self.waits:
            if wait.seconds < self.settled:
                wait.holders = narrowed(wait.holders)
            if wait.holders or wait.seconds >= self.settled:
                self.waits_of[wait.rank].append(wait)

    def _find_chain_ends(self) -> None:
        successors = _successors(self.waits_of)
        starts: list[Node] = [wait.holders for wait in self.stalled if wait.holders]
        reached = _ranks(reachable(starts, successors))
        onward = (wait for rank in reached for wait in self.waits_of.get(rank, ()))
        self.chain = list(dict.fromkeys([*self.stalled, *onward]))
        self.unexplained = [wait for wait in self.chain if not wait.holders]
        self.wait_for = _longest_wait_for_each(self.chain)
        for ranks in map(_ranks, dead_ends(starts, successors)):
            if len(ranks) > 1:
                self._judge_tangle(ranks)
            elif not self.waits_of.get(ranks[0]):
                self._judge_sink(ranks[0])

    def _judge_tangle(self, ranks: list[int]) -> None:
        """A rank that only left a call open is free to move, so a cycle through it is no cycle."""
        hard = {rank: [w for w in self.waits_of[rank] if not w.soft] for rank in ranks}
        lasting = [w for waits in hard.values() for w in waits if w.seconds >= self.settled]
        needed = _longest_wait_for_each([wait for wait in lasting if not wait.is_listening])
        for rank, wait in (_longest_wait_for_each(lasting) | needed).items():
            if hard[rank] and is_free(hard[rank], wait):
                hard[rank] = []
        for knot in map(_ranks, dead_ends(list[Node](ranks), _successors(hard))):
            if len(knot) > 1:
                self.cycles.append({rank: hard[rank] for rank in sorted(knot)})
            elif not hard[knot[0]] and knot[0] in needed:
                self.wait_for[knot[0]] = needed[knot[0]]
                self._judge_sink(knot[0])

    def _judge_sink(self, rank: int) -> None:
        standing, wait = self.standings[rank], self.wait_for[rank]
        out_of_date = standing.at < wait.since + min(self.settled, wait.seconds / 2)
        if out_of_date and not standing.dead:
            wait.unseen |= {rank}
            self.unexplained.append(wait)
        # A rank fresh out of a long wait of its own has not had the time to arrive.
        elif standing.dead or standing.at - standing.released_at(self.settled) >= self.settled:
            self.sinks[rank] = wait


def _ranks(nodes: Iterable[Node]) -> list[int]:
    return [node for node in nodes if isinstance(node, int)]


def _successors(waits_of: Mapping[int, list[Wait]]) -> Callable[[Node], Iterable[Node]]:
    def successors(node: Node) -> Iterable[Node]:
        if isinstance(node, frozenset):
            return node
        return [wait.holders for wait in waits_of.get(node, ()) if wait.holders]

    return successors


def _upstream(waits: list[Wait], ranks: Iterable[int]) -> set[Node]:
    waiting_for: dict[Node, list[Node]] = defaultdict(list)
    for wait in waits:
        if wait.holders not in waiting_for:
            for holder in wait.holders:
                waiting_for[holder].append(wait.holders)
        waiting_for[wait.holders].append(wait.rank)
    return set(reachable(list[Node](ranks), lambda node: waiting_for.get(node, ())))


def _longest_wait_for_each(waits: list[Wait]) -> dict[int, Wait]:
    longest: dict[frozenset[int], Wait] = {}
    for wait in sorted(waits, key=lambda wait: -wait.seconds):
        longest.setdefault(wait.holders, wait)
    return {rank: wait for holders, wait in reversed(longest.items()) for rank in holders}
