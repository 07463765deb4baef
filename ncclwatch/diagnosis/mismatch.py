"""Ranks issued incompatible calls at the same position."""

from dataclasses import replace

from ncclwatch.diagnosis.alignment import has_graphs
from ncclwatch.diagnosis.disagreements import Disagreement
from ncclwatch.diagnosis.divergence import Divergence, find_divergence
from ncclwatch.diagnosis.failures import Failure, was_aborted_by_backend
from ncclwatch.diagnosis.graph import WaitGraph
from ncclwatch.diagnosis.merging import followed_by
from ncclwatch.diagnosis.waiters import call_finding
from ncclwatch.model.ops import State
from ncclwatch.model.verdict import Finding, Verdict
from ncclwatch.model.wording import agree, ranks_named, sentence

LANES_WALKED = 8
SAME_CALLS = "Look for a branch, an early continue or a caught error that only {who} took."
ADVICE = {
    "op": "Every rank must make the same calls in the same order. " + SAME_CALLS,
    "root": "Pass the same root on every rank. It is a global rank, also in a subgroup.",
    "dtype": "Cast the tensor to one dtype on every rank before the call.",
    "size": "The tensors must fit each other. Pad them, or exchange their sizes first.",
    "reduce op": "Pass the same reduce op on every rank.",
    "splits": "Exchange the split sizes first, with an all_to_all of the counts.",
}


def describe_mismatch(graph: WaitGraph, found: Disagreement, failures: list[Failure]) -> Verdict:
    key, culprits = found.key, found.culprits
    by_rank = {standing.rank.rank: (standing, row) for standing, row in found.rows.items()}
    evidence = [
        call_finding("call", sentence(f"{ranks_named(side)} called"), side, *by_rank[side[0]])
        for side in sorted(found.sides, key=lambda side: side[0] not in culprits)
    ]
    evidence += [Finding("cause", detail) for detail in found.details]
    advice = ADVICE[found.about.partition(" and ")[0]]
    divergence = None
    if key.is_collective and not found.details:
        divergence = find_divergence(key, graph.scene.comparable_lanes[key], found.seq)
        sites_differ = len({s.rank.call(row).stack for s, row in found.rows.items()}) > 1
        if divergence and set(divergence.ranks) in [set(culprits), *map(set, found.sides)]:
            evidence.append(divergence.finding)
            advice = ADVICE["op"]
        elif sites_differ and found.about != "op":
            advice = f"The call sites differ. {SAME_CALLS} If they are meant to: {advice}"

    states = [standing.columns["state"][row] for standing, row in found.rows.items()]
    if all(state == State.FINISHED for state in states):
        evidence.append(Finding("note", "The call finished, so its result cannot be trusted"))
    if aborted := [failure.rank for failure in failures if was_aborted_by_backend(failure)]:
        text = f"The backend aborted {ranks_named(aborted)} as a result"
        evidence.append(Finding("note", text, aborted))
    stuck = [w for w in graph.stalled if w.confirmed and found.rows.get(w.waiter) == w.entry]

    where = f"call #{found.seq} of {key.group.label}"
    everyone = ranks_named([rank for side in found.sides for rank in side])
    who = f"{ranks_named(culprits)} {agree(culprits, 'differs', 'differ')}"
    all_in = not any(wait.holders or wait.unseen for wait in stuck)
    cannot_finish = found.about == "op" or (all_in and found.about != "reduce op")
    verdict = Verdict(
        kind="mismatch",
        culprits=culprits,
        confidence="high",
        summary=f"{who if culprits else f'{everyone} disagree'} in the {found.about} of {where}",
        evidence=evidence,
        advice=[advice.format(who=ranks_named(culprits) if culprits else "some ranks")],
        stall=stuck[0].as_stall() if stuck else None,
        proven=cannot_finish and bool(stuck) and all(wait.is_for_good for wait in stuck),
    )
    # Several ranks that slipped, one after another, can leave the one that did not outvoted.
    if (
        divergence
        and divergence.convincing
        and divergence.is_minority
        and divergence.ranks != culprits
    ):
        return followed_by(_describe_divergence(divergence), verdict)
    return verdict


def traced_to_divergence(graph: WaitGraph, hang: Verdict) -> Verdict:
    """A hang in which every pair of calls was compatible may still go back to a skipped call."""
    found = _divergence_behind(graph)
    if found is None:
        return hang
    cause = _describe_divergence(found)
    confirms_hang = (found.ranks == hang.culprits) if found.is_minority else found.is_complete
    if confirms_hang:
        evidence = [*hang.evidence, found.finding]
        return replace(hang, evidence=evidence, advice=cause.advice + hang.advice)
    return followed_by(cause, hang)


def _describe_divergence(found: Divergence) -> Verdict:
    who = ranks_named(found.ranks)
    return Verdict(
        kind="mismatch",
        culprits=found.ranks if found.is_minority else [],
        confidence="medium",
        summary=f"{who} got out of step with {ranks_named(found.others)}",
        evidence=[found.finding],
        advice=[ADVICE["op"].format(who=who if found.is_minority else "some ranks")],
    )


def _divergence_behind(graph: WaitGraph) -> Divergence | None:
    lanes = graph.scene.comparable_lanes
    waits = {w.lane: w for w in graph.chain if w.lane in lanes and w.lane and w.lane.is_collective}
    for key, wait in list(waits.items())[:LANES_WALKED]:
        found = find_divergence(key, lanes[key], wait.seq)
        if found and found.convincing and not has_graphs(lanes[key]):
            return found
    return None
