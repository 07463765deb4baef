"""A live rank never reached what the others wait in."""

from collections import defaultdict
from collections.abc import Iterator

from ncclwatch.diagnosis.graph import WaitGraph
from ncclwatch.diagnosis.sighting import Sighting, sight
from ncclwatch.diagnosis.standing import Standing
from ncclwatch.diagnosis.wait import Wait
from ncclwatch.diagnosis.waiters import waiter_findings
from ncclwatch.model.calls import SetupCall
from ncclwatch.model.frames import telling_frame
from ncclwatch.model.verdict import Confidence, Finding, Verdict
from ncclwatch.model.wording import agree, counted, ranks_named, sentence


def find_straggler(graph: WaitGraph) -> Verdict | None:
    stall = graph.stall
    if stall is None or not graph.sinks or departed_sinks(graph):
        return None
    culprits = sorted(graph.sinks)
    victims = {wait.rank for wait in graph.chain} - set(culprits)
    verb = f"{agree(culprits, 'is', 'are')} holding up" if stall.ongoing else "held up"

    alike: dict[tuple[object, ...], dict[int, Sighting]] = defaultdict(dict)
    for rank in culprits:
        seen = sight(graph.standings[rank], graph.sinks[rank])
        alike[seen.stack, seen.activity, seen.current][rank] = seen
    evidence, advice = waiter_findings(graph.chain, culprits), []
    for sightings in alike.values():
        evidence += _culprit_findings(graph, sightings)
        advice.append(_advice(graph, sightings, stall.ongoing))
    if len(culprits) > len(victims):
        few = ranks_named(victims)
        advice.append(f"The waiters are the minority, so check that the call on {few} is meant.")
    problems = (seen.problem for sightings in alike.values() for seen in sightings.values())
    advice += dict.fromkeys(filter(None, problems))
    return Verdict(
        kind="straggler",
        culprits=culprits,
        confidence=_confidence(graph),
        summary=f"{ranks_named(culprits)} {verb} {counted(len(victims), 'rank')}",
        evidence=evidence,
        advice=advice,
        stall=stall,
    )


def departed_sinks(graph: WaitGraph) -> list[int]:
    """Those that had ended, or begun teardown, before the wait for them became a stall."""
    return [
        rank
        for rank, wait in sorted(graph.sinks.items())
        if (left_at := graph.standings[rank].left_at(wait.lane)) is not None
        and left_at < wait.since + 2 * graph.settled
    ]


def _confidence(graph: WaitGraph) -> Confidence:
    in_full_view = not graph.unexplained and not any(wait.unseen for wait in graph.chain)
    return "high" if in_full_view and any(wait.confirmed for wait in graph.stalled) else "medium"


def _culprit_findings(graph: WaitGraph, sightings: dict[int, Sighting]) -> Iterator[Finding]:
    ranks = list(sightings)
    standing, seen = graph.standings[ranks[0]], sightings[ranks[0]]
    rank, over = standing.rank, standing.rank.ending is not None
    hosts = {graph.standings[number].rank.host for number in ranks}
    process = agree(ranks, f"{rank.host}, pid {rank.pid}", counted(len(hosts), "host"))
    if len(ranks) > 1 and len(hosts) == 1:
        process = rank.host
    absence = _absence(standing, graph.sinks[ranks[0]], ranks, over)
    text = f"{sentence(ranks_named(ranks))} ({process}) {absence}."

    it_is = agree(ranks, "It was", "They were") if over else agree(ranks, "It is", "They are")
    if seen.activity is not None:
        cpu = "" if seen.cpu is None else f", at {seen.cpu:.0%} CPU"
        text += f" {it_is} {seen.activity.doing}{cpu}"
    elif seen.current:
        text += f" {it_is} here when the job ended"
    else:
        text += " No stack was sampled"
    text += "" if seen.current or not seen.stack else ". Last seen at"
    yield Finding("culprit", text, ranks, seen.stack)

    for stack, names in seen.helpers.items():
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        yield Finding("helper", f"Rank {rank.rank}'s {names[0]}{more}", ranks[:1], stack)
    if rank.ending and rank.ending.exception and not rank.ending.from_outside:
        yield Finding("note", f"Later, rank {rank.rank} {rank.ending.describe()}", ranks[:1])


def _absence(standing: Standing, wait: Wait, ranks: list[int], over: bool) -> str:
    has_not = "never" if over else f"{agree(ranks, 'has', 'have')} not"
    call, lane = wait.call, standing.lanes.get(wait.lane) if wait.lane else None
    if isinstance(call, SetupCall):
        inside = standing.open_setup is not None
        return f"{has_not} {'finished' if inside else 'called'} {call.function}"
    if lane is not None and wait.seq in lane.open_seqs:
        return f"entered #{call.seq} and {has_not} finished it"
    if call.op in ("send", "recv"):
        return f"{has_not} called the matching {'recv' if call.op == 'send' else 'send'}"
    if lane is None or not len(lane.rows) or lane.shift or len(ranks) > 1:
        return f"{has_not} called {call.op} #{call.seq}"
    done = "finished" if lane.has_finished(lane.issued) else "issued"
    return f"{done} #{lane.issued} and {has_not} called #{lane.issued + 1}"


def _advice(graph: WaitGraph, sightings: dict[int, Sighting], ongoing: bool) -> str:
    number, seen = next(iter(sightings.items()))
    who, frame = ranks_named(sightings), telling_frame(next(iter(seen.helpers), seen.stack))
    place = frame.place if frame else "its last call"
    if seen.activity is None or not (seen.current or seen.activity.needs_no_stack):
        return f"Look at what {who} ran {'at' if seen.current else 'after'} {place}."
    advice = seen.activity.advice.format(rank=who, place=place)
    if ongoing and seen.activity.live_advice:
        advice += " " + seen.activity.live_advice.format(pid=graph.standings[number].rank.pid)
    return advice
