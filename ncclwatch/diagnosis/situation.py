"""Hand the views what a verdict rests on, so that they need no diagnosis of their own."""

from collections import defaultdict
from collections.abc import Iterator

from ncclwatch.diagnosis.graph import WaitGraph
from ncclwatch.diagnosis.wait import Wait
from ncclwatch.model.calls import Call
from ncclwatch.model.verdict import Situation, Verdict, Waiting


def situation_of(verdict: Verdict, graph: WaitGraph) -> Situation:
    standings = graph.scene.everyone
    waiting = _delayed(verdict) if verdict.kind in ("healthy", "slow") else _blocked(graph)
    return Situation(
        clock_offsets={standing.rank.host: standing.offset for standing in standings.values()},
        waiting=list(waiting),
        shifts={
            (number, key.group): lane.shift
            for number, standing in standings.items()
            for key, lane in standing.lanes.items()
            if lane.shift
        },
    )


def _blocked(graph: WaitGraph) -> Iterator[Waiting]:
    alike: dict[object, list[Wait]] = defaultdict(list)
    for wait in sorted(graph.chain, key=lambda wait: -wait.seconds):
        if wait.can_stall:
            alike[wait.lane, wait.seq, wait.holders, wait.site].append(wait)
    for waits in alike.values():
        first = waits[0]
        rows = {w.rank: w.entry if isinstance(w.entry, int) else None for w in waits}
        yield Waiting(rows, first.call, first.holders, first.unseen, first.since, first.seconds)


def _delayed(verdict: Verdict) -> Iterator[Waiting]:
    culprits = set(verdict.culprits)
    for finding in verdict.evidence:
        if isinstance(call := finding.call, Call) and call.group:
            others = call.group.members if call.tag is None else [call.peer]
            rows = dict.fromkeys(r for r in others if r is not None and r not in culprits)
            seconds = verdict.delays[call.rank]
            yield Waiting(rows, call, frozenset(finding.ranks), frozenset(), None, seconds)
