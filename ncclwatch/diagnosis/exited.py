"""A rank finished its script, or began teardown, while others still need it."""

from collections import defaultdict

from ncclwatch.diagnosis.failure_findings import echo_findings
from ncclwatch.diagnosis.failures import Failure
from ncclwatch.diagnosis.graph import WaitGraph
from ncclwatch.diagnosis.sighting import samples_during
from ncclwatch.diagnosis.standing import Standing
from ncclwatch.diagnosis.wait import Wait
from ncclwatch.diagnosis.waiters import absence, waiter_findings
from ncclwatch.model.calls import DESTROY
from ncclwatch.model.frames import own_frames
from ncclwatch.model.lanes import LaneKey
from ncclwatch.model.verdict import Finding, Verdict
from ncclwatch.model.wording import agree, counted, ranks_named, sentence

# Peers notice a closed connection a little before the sidecar notices the process's end.
NOTICING_SECONDS = 1.0
ADVICE = (
    "Find out why {who} stopped early: uneven data, a skipped step, a break, return or sys.exit,"
    " or an error that was caught. drop_last=True, or DDP's join(), evens out the data."
)


def find_exited(graph: WaitGraph, failures: list[Failure]) -> Verdict | None:
    departed = _departed(graph, failures)
    if not departed:
        return None
    culprits = sorted(departed)
    waits = graph.leading_to(culprits)
    alike: dict[object, list[int]] = defaultdict(list)
    for rank in culprits:
        standing = graph.standings[rank]
        alike[_how(standing), standing.last_call_site].append(rank)
    evidence = [_finding(graph.standings[r[0]], departed[r[0]], r) for r in alike.values()]
    victims = {wait.rank for wait in waits} - set(culprits)
    stall = waits[0].as_stall()
    advice = [ADVICE.format(who=ranks_named(culprits))]
    if len(culprits) > len(victims):
        advice.append(f"Most ranks left, so {ranks_named(victims)} may have a step too many.")
    return Verdict(
        kind="exited",
        culprits=culprits,
        confidence="high",
        summary=f"{ranks_named(culprits)} left while {counted(len(victims), 'rank')} still needed"
        f" {agree(culprits, 'it', 'them')}",
        evidence=evidence + waiter_findings(waits, culprits) + echo_findings(failures),
        advice=advice,
        stall=stall,
        proven=any(wait.is_for_good for wait in waits)
        and all(_is_gone(graph.standings[r], w) for r, w in departed.items()),
    )


def _departed(graph: WaitGraph, failures: list[Failure]) -> dict[int, Wait]:
    """Not those that left because something had already gone wrong."""
    too_late = min(
        (f.at + (0 if f.timed_out_after else NOTICING_SECONDS) for f in failures[:1]),
        default=float("inf"),
    )
    troubled = {failure.rank for failure in failures if not failure.after_clean_end}
    needs: dict[object, Wait] = {}
    for wait in graph.chain:
        if wait.can_stall:
            needs.setdefault((wait.lane, wait.holders), wait)
    departed: dict[int, Wait] = {}
    for wait in needs.values():
        for rank in wait.holders - troubled:
            standing = graph.standings[rank]
            left_at = standing.left_at(wait.lane)
            # A host can run on to its end while its device still waits for someone else.
            own_waits = (own for own in graph.waits_of.get(rank, ()) if own.lane and not own.soft)
            if left_at is None or left_at > too_late or any(own_waits):
                continue
            is_overdue = bool(failures) or wait.is_overdue(float("inf"))
            if _is_gone(standing, wait) or (is_overdue and not _is_at_work(standing, wait)):
                departed.setdefault(rank, wait)
    return departed


def _is_gone(standing: Standing, wait: Wait) -> bool:
    """The end of a script is not enough: its threads and exit handlers may still make calls."""
    lane = standing.lanes.get(LaneKey(wait.lane.group)) if wait.lane else None
    in_teardown = standing.open_setup is not None and standing.open_setup.function == DESTROY
    ending = standing.rank.ending
    has_died = ending is not None and ending.died_at is not None and ending.clean
    destroyed = bool(lane and standing.is_past(lane.membership.destroyed_at))
    return (
        standing.dead or in_teardown or destroyed or (has_died and not _is_at_work(standing, wait))
    )


def _is_at_work(standing: Standing, wait: Wait) -> bool:
    ended_at = standing.rank.ending and standing.rank.ending.script_ended_at
    since = [s for s in samples_during(standing, wait) if ended_at and s.at > ended_at]
    threads = (thread for sample in since[-1:] for thread in sample.threads)
    return any(own_frames(thread.stack) and not thread.locked_for_good for thread in threads)


def _how(standing: Standing) -> str:
    ending = standing.rank.ending
    if any(setup.function == DESTROY for setup in standing.setup_calls[-1:]) or ending is None:
        return f"called {DESTROY}"
    return "finished the script" if ending.script_ended_at else ending.describe()


def _finding(standing: Standing, wait: Wait, ranks: list[int]) -> Finding:
    text = f"{ranks_named(ranks)} {absence(standing, wait, ranks, over=True)}, and"
    text += f" {_how(standing)}" + (". The last call was" if standing.last_call_site else "")
    return Finding("call", sentence(text), ranks, standing.last_call_site, standing.labels)
