"""Walk a graph without recursion: a wait chain can be as long as the world."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def reachable(starts: Iterable[Node], successors: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Nearest first."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for node in found:
        for successor in successors(node):
            if successor not in seen:
                seen.add(successor)
                found.append(successor)
    return found


def dead_ends(
    starts: Iterable[Node], successors: Callable[[Node], Iterable[Node]]
) -> list[list[Node]]:
    """The reachable components that no edge leaves: single sinks, and closed cycles (Tarjan)."""
    order: dict[Node, int] = {}
    lowest: dict[Node, int] = {}
    done: set[Node] = set()
    leaky: set[Node] = set()
    trail: list[Node] = []
    found = []
    for start in starts:
        path = [] if start in order else [(start, iter(successors(start)))]
        while path:
            node, remaining = path[-1]
            if node not in order:
                order[node] = lowest[node] = len(order)
                trail.append(node)
            for successor in remaining:
                if successor not in order:
                    path.append((successor, iter(successors(successor))))
                    break
                if successor in done:
                    leaky.add(node)
                else:
                    lowest[node] = min(lowest[node], order[successor])
            else:
                path.pop()
                if lowest[node] < order[node]:
                    lowest[path[-1][0]] = min(lowest[path[-1][0]], lowest[node])
                    continue
                component = [trail.pop()]
                while component[-1] != node:
                    component.append(trail.pop())
                done.update(component)
                if leaky.isdisjoint(component):
                    found.append(component)
                if path:
                    leaky.add(path[-1][0])
    return found
