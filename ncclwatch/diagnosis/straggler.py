"""A live rank never reached what the others wait in."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

from ncclwatch.diagnosis.failures import Failure
from ncclwatch.diagnosis.graph import WaitGraph
from ncclwatch.diagnosis.sighting import Sighting, sight
from ncclwatch.diagnosis.standing import Standing
from ncclwatch.diagnosis.waiters import absence, waiter_findings
from ncclwatch.model.frames import telling_frame
from ncclwatch.model.job import NS
from ncclwatch.model.ops import State
from ncclwatch.model.process import Origin
from ncclwatch.model.verdict import Confidence, Finding, Verdict
from ncclwatch.model.wording import agree, counted, duration, ranks_named, sentence

SHORTEST_HANG_SECONDS = 2.0
UNUSUAL_WAIT_FACTOR = 3
# An error in a task may have been read and handled, so only a recent one is suspect.
RECENT_CALLS = 3
SWALLOWED = {
    Origin.THREAD: "its thread {thread} died of",
    Origin.CALLBACK: "a future's callback on its thread {thread} raised",
    Origin.TASK: "a task on its thread {thread} raised",
}


def find_straggler(graph: WaitGraph, but: Collection[int] = ()) -> Verdict | None:
    stall = graph.stall
    culprits = sorted(
        rank for rank in graph.sinks if rank not in but and not graph.standings[rank].dead
    )
    unsure = {rank for rank in culprits if _may_wait_unseen(graph, rank)}
    # All but one of them may only be waiting, and so may that one, for a rank that runs free.
    if len(culprits) > 1 or (unsure and _has_free_ranks(graph)):
        culprits = [rank for rank in culprits if rank not in unsure]
    if stall is None or not culprits:
        return None
    chain = graph.leading_to(culprits)
    victims = {wait.rank for wait in chain} - set(culprits)
    verb = f"{agree(culprits, 'is', 'are')} holding up" if stall.ongoing else "held up"

    alike: dict[tuple[object, ...], dict[int, Sighting]] = defaultdict(dict)
    for rank in culprits:
        seen = sight(graph.standings[rank], graph.sinks[rank])
        alike[seen.stack, seen.activity, seen.current][rank] = seen
    evidence, advice = waiter_findings(chain, culprits), []
    for sightings in alike.values():
        evidence += _culprit_findings(graph, sightings)
        for cause in _swallowed_error(graph.standings[next(iter(sightings))]):
            evidence.append(cause)
            advice.append("Fix that error, and let a failure in the background end the rank.")
        advice.append(_advice(graph, sightings, stall.ongoing))
    if len(culprits) > len(victims):
        few = ranks_named(victims)
        advice.append(f"The waiters are the minority, so check that the call on {few} is meant.")
    problems = (seen.problem for sightings in alike.values() for seen in sightings.values())
    advice += dict.fromkeys(filter(None, problems))
    return Verdict(
        kind="straggler",
        culprits=culprits,
        confidence=_confidence(graph, is_unsure=bool(unsure)),
        summary=f"{ranks_named(culprits)} {verb} {counted(len(victims), 'rank')}",
        evidence=evidence,
        advice=advice,
        stall=stall,
    )


def find_straggler_of_killed_job(graph: WaitGraph, failures: list[Failure]) -> Verdict | None:
    """For a job that was ended before the threshold: a wait far beyond any that it got over."""
    job = graph.job
    noticed = {failure.rank for failure in failures if failure.echo}
    killed = {n: rank.ending for n, rank in job.ranks.items() if n not in noticed}
    if graph.stall or not failures or not all(e and e.from_outside for e in killed.values()):
        return None
    longest_ns = 0
    for rank in job.ranks.values():
        finished = rank.columns["state"] == State.FINISHED
        took_ns = rank.columns["finished_ns"] - rank.columns["issued_ns"]
        longest_ns = max(longest_ns, int(took_ns.max(where=finished, initial=0)))
    patience = max(SHORTEST_HANG_SECONDS, UNUSUAL_WAIT_FACTOR * longest_ns / NS)
    verdict = find_straggler(WaitGraph(graph.scene, patience))
    if verdict is None or not killed.keys() >= set(verdict.culprits):
        return None
    return replace(verdict, confidence="low")


def _may_wait_unseen(graph: WaitGraph, number: int) -> bool:
    standing = graph.standings[number]
    if standing.rank.source != "trace":
        return standing.rank.may_wait_unseen
    seen = sight(standing, graph.sinks[number])
    # After a replay, the host spins in whatever next needs the GPU's result.
    replays = any(membership.has_graphs for membership in standing.rank.memberships.values())
    spins = bool(seen.activity and seen.activity.is_computing and seen.progress != "advancing")
    return bool(seen.activity and seen.activity.hides_a_wait) or (replays and spins)


def _has_free_ranks(graph: WaitGraph) -> bool:
    accounted = graph.sinks.keys() | {wait.rank for wait in graph.scene.waits}
    is_traced = all(graph.standings[rank].rank.source == "trace" for rank in graph.sinks)
    return is_traced and len(accounted) < graph.job.world_size


def _confidence(graph: WaitGraph, is_unsure: bool) -> Confidence:
    sources = {graph.standings[rank].rank.source for rank in graph.sinks}
    if "stacks" in sources:
        in_calls = all(
            call.stack[-1].library for wait in graph.stalled if (call := wait.call).stack
        )
        return "medium" if in_calls and not graph.job.missing_ranks else "low"
    if "log" in sources or is_unsure:
        return "medium"
    in_full_view = not graph.unexplained and not any(wait.unseen for wait in graph.chain)
    return "high" if in_full_view and any(wait.confirmed for wait in graph.stalled) else "medium"


def _culprit_findings(graph: WaitGraph, sightings: dict[int, Sighting]) -> Iterator[Finding]:
    ranks = list(sightings)
    standing, seen = graph.standings[ranks[0]], sightings[ranks[0]]
    rank, over = standing.rank, not graph.sinks[ranks[0]].as_stall().ongoing
    hosts = {graph.standings[number].rank.host for number in ranks}
    place = rank.host if len(hosts) == 1 else counted(len(hosts), "host")
    text = sentence(ranks_named(ranks)) + agree(ranks, rank.whereabouts, place and f" ({place})")
    text += " reported no timeout, and" if rank.source == "log" else ""
    text += f" {absence(standing, graph.sinks[ranks[0]], ranks, over)}."

    it_is = agree(ranks, "It was", "They were") if over else agree(ranks, "It is", "They are")
    if seen.activity is not None:
        cpu = "" if seen.cpu is None else f", at {seen.cpu:.0%} CPU"
        text += f" {it_is} {seen.activity.doing}{cpu}"
        text += f", {seen.progress}" if seen.progress else ""
    elif seen.current:
        text += f" {it_is} here when the job ended"
    elif rank.source == "trace":
        text += " No stack was sampled"
    else:
        text = text.removesuffix(".")
    text += "" if seen.current or not seen.stack else ". Last seen at"
    yield Finding("culprit", text, ranks, seen.stack, standing.labels)

    for stack, names in seen.helpers.items():
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        yield Finding("helper", f"Rank {rank.rank}'s {names[0]}{more}", ranks[:1], stack)
    if rank.ending and rank.ending.exception and not rank.ending.from_outside:
        yield Finding("note", f"Later, rank {rank.rank} {rank.ending.describe()}", ranks[:1])


def _swallowed_error(standing: Standing) -> Iterator[Finding]:
    issued_ns = standing.columns["issued_ns"][standing.issued]
    recent = issued_ns[-RECENT_CALLS] / NS if len(issued_ns) >= RECENT_CALLS else 0.0
    suspects = [
        raised
        for raised in standing.rank.raised
        if raised.origin in SWALLOWED and standing.is_past(raised.at)
        if raised.origin is not Origin.TASK or raised.at >= recent
    ]
    for raised in sorted(suspects, key=lambda raised: raised.origin is not Origin.TASK)[-1:]:
        ago = duration(standing.at + standing.offset - raised.at)
        text = (
            f"Likely cause, {ago} earlier" if standing.rank.has_measured_times else "Likely cause"
        )
        text += f": {' '.join(SWALLOWED[raised.origin].format(thread=raised.thread).split())}"
        text += f" {raised.exception.splitlines()[0]}"
        yield Finding("cause", text, [standing.rank.rank], raised.stack)


def _advice(graph: WaitGraph, sightings: dict[int, Sighting], ongoing: bool) -> str:
    number, seen = next(iter(sightings.items()))
    who, frame = ranks_named(sightings), telling_frame(next(iter(seen.helpers), seen.stack))
    place = frame.place if frame else "its last call"
    if not graph.standings[number].rank.was_seen_running and seen.activity is None:
        return (
            f"Look at what {who} did after {place if frame else 'the last step'}. For a stack, run"
            " `ncclwatch attach` while the job hangs, or add ncclwatch.enable()."
        )
    if seen.activity is None or not (seen.current or seen.activity.needs_no_stack):
        return f"Look at what {who} ran {'at' if seen.current else 'after'} {place}."
    advice = seen.activity.advice.format(rank=who, place=place)
    if ongoing and seen.activity.live_advice:
        advice += " " + seen.activity.live_advice.format(pid=graph.standings[number].rank.pid)
    return advice
