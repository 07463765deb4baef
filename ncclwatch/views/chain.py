"""The wait-for graph, with equal ranks merged into a few nodes."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from ncclwatch.model.verdict import Waiting
from ncclwatch.views.cast import Cast, Deed, Row

MOST_NODES, MOST_CULPRIT_NODES, DEEPEST = 8, 6, 3


class Node(NamedTuple):
    row: Row
    depth: int  # how many waits lie between it and the ends of the chains
    deed: Deed
    waits: bool


class Chain:
    """
    Attributes:
        edges: From the index of a node that waits to that of a node that it waits for.
    """

    def __init__(self, cast: Cast) -> None:
        self.cast, waiting = cast, cast.situation.waiting
        targets = {wait: wait.holders or wait.unseen for wait in waiting}
        involved = set(cast.waiting).union(cast.culprits, *set(targets.values()))
        self.depths = self._depths(targets, involved)
        culprits = sorted(cast.culprits)
        rows = cast.fold(culprits, self._by_call, most=MOST_CULPRIT_NODES) + self._merged(
            sorted(involved - cast.culprits)
        )
        rows.sort(key=lambda row: self.depths[row.ranks[0]])
        self.nodes = [
            Node(row, self.depths[row.ranks[0]], self._deed(row), row.ranks[0] in cast.waiting)
            for row in rows
        ]
        node_of = {rank: index for index, row in enumerate(rows) for rank in row.ranks}
        nodes_in = {ranks: {node_of[rank] for rank in ranks} for ranks in set(targets.values())}
        self.edges = sorted(
            {
                (waiter, holder)
                for wait, ranks in targets.items()
                for waiter in {node_of[rank] for rank in wait.rows}
                for holder in nodes_in[ranks]
                if holder != waiter or len(rows[holder].ranks) > 1
            }
        )

    def _merged(self, ranks: list[int]) -> list[Row]:
        likenesses = (
            self._by_call,
            lambda rank: (self.depths[rank], self.cast.wait_kind(rank)),
            self.depths.get,
        )
        return self.cast.fold(ranks, *likenesses, most=MOST_NODES, always=True)

    def _by_call(self, rank: int) -> Hashable:
        return self.cast.waiting.get(rank)

    def _depths(self, targets: dict[Waiting, frozenset[int]], ranks: set[int]) -> dict[int, int]:
        waiters: dict[frozenset[int], list[int]] = defaultdict(list)
        for wait, holders in targets.items():
            waiters[holders] += wait.rows
        level = set(self.cast.culprits) | (ranks - self.cast.waiting.keys())
        depths: dict[int, int] = {}
        for depth in range(DEEPEST):
            depths |= dict.fromkeys(level, depth)
            behind = (some for holders, some in waiters.items() if not holders.isdisjoint(level))
            level = set().union(*behind) - depths.keys()
        return dict.fromkeys(ranks, DEEPEST) | depths

    def _deed(self, row: Row) -> Deed:
        if len(set(map(self.cast.wait_kind, row.ranks))) > 1:
            return Deed("wait in various calls")
        deed = self.cast.deed(row.ranks[0])
        is_one_call = len(set(map(self.cast.waiting.get, row.ranks))) == 1
        return deed if is_one_call else deed._replace(what=f"{deed.what} or one like it")
