"""The wait-for graph, with equal ranks merged into a few nodes."""

from collections import defaultdict
from typing import NamedTuple

from ncclwatch.model.verdict import Waiting
from ncclwatch.views.cast import Cast, Row
from ncclwatch.views.deeds import Deed, common_deed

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
        sides: The nodes whose calls do not fit each other.
    """

    def __init__(self, cast: Cast) -> None:
        self.cast = cast
        self.unequal = set(cast.findings) if cast.verdict.kind == "mismatch" else set()
        targets = {wait: wait.holders or wait.unseen for wait in cast.situation.waiting}
        involved = set(cast.waiting).union(cast.culprits, self.unequal, *set(targets.values()))
        self.depths = self._depths(targets, involved)
        likenesses = (
            cast.waiting.get,
            lambda rank: (self.depths[rank], cast.wait_kind(rank)),
            self.depths.get,
        )
        rows = cast.fold(sorted(cast.culprits), cast.waiting.get, most=MOST_CULPRIT_NODES)
        rows += cast.fold(
            sorted(involved - cast.culprits), *likenesses, most=MOST_NODES, always=True
        )
        self.nodes = sorted(map(self._node, rows), key=lambda node: node.depth)
        self.sides = [n for n, node in enumerate(self.nodes) if node.row.ranks[0] in self.unequal]
        node_of = {rank: n for n, node in enumerate(self.nodes) for rank in node.row.ranks}
        nodes_in = {ranks: {node_of[rank] for rank in ranks} for ranks in set(targets.values())}
        edges = {
            (waiter, holder)
            for wait, ranks in targets.items()
            for waiter in {node_of[rank] for rank in wait.rows}
            for holder in nodes_in[ranks]
        }
        self.edges = sorted(edge for edge in edges if self._leads_on(*edge))

    def _node(self, row: Row) -> Node:
        depth = min(map(self.depths.__getitem__, row.ranks))
        return Node(row, depth, common_deed(self.cast, row), row.ranks[0] in self.cast.waiting)

    def _leads_on(self, waiter: int, holder: int) -> bool:
        """Merged victims also wait for each other, which would look like a cycle."""
        one, other = self.nodes[waiter], self.nodes[holder]
        if self.cast.verdict.kind == "deadlock" and one.row.is_culprit:
            return other.row.is_culprit and (waiter != holder or len(one.row.ranks) > 1)
        return one.depth > other.depth and waiter not in self.sides

    def _depths(self, targets: dict[Waiting, frozenset[int]], ranks: set[int]) -> dict[int, int]:
        waiters: dict[frozenset[int], list[int]] = defaultdict(list)
        for wait, holders in targets.items():
            waiters[holders] += wait.rows
        held = {rank for holders, some in waiters.items() if holders for rank in some}
        level = set(self.cast.culprits) | self.unequal | (ranks - held)
        depths: dict[int, int] = {}
        for depth in range(DEEPEST):
            depths |= dict.fromkeys(level, depth)
            behind = (some for holders, some in waiters.items() if not holders.isdisjoint(level))
            level = set().union(*behind) - depths.keys()
        return dict.fromkeys(ranks, DEEPEST) | depths
