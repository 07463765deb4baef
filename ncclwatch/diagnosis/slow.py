"""The job advances, but the same ranks keep the others waiting."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncclwatch.diagnosis.alignment import Parts
from ncclwatch.diagnosis.lost_time import Span, Stretch, costliest_stretch
from ncclwatch.diagnosis.pace import FEWEST_CALLS, Pace, common_rows, paces
from ncclwatch.diagnosis.scene import Scene
from ncclwatch.diagnosis.standing import Standing
from ncclwatch.model.frames import framework_frame, own_frames, telling_frame
from ncclwatch.model.job import NS
from ncclwatch.model.lanes import Rows
from ncclwatch.model.process import MAIN_THREAD
from ncclwatch.model.verdict import Finding, Verdict
from ncclwatch.model.wording import agree, counted, duration, ranks_named, sentence

LEAST_SHARE = 0.2
LEAST_SECONDS = 0.25
# In standard errors. A balanced job's noise, or a few long checkpoints, stay below it.
LEAST_CONSISTENCY = 4.0
FEWEST_SPIKES = 7
# A device's progress is read four times a second, so hosts' clocks are aligned no better.
LEAST_LATENESS = 0.25


class Delay(NamedTuple):
    standing: Standing
    rows: Rows
    typical: Span  # the member that it is measured against
    seconds: float
    share: float
    is_slow: bool


def judge_pace(scene: Scene, healthy: Verdict) -> Verdict:
    """`slow`, or the healthy verdict with what each rank has cost."""
    if not all(rank.has_measured_times for rank in scene.job.ranks.values()):
        return healthy
    worst: dict[int, Delay] = {}
    notes: list[Finding] = []
    for key, parts in scene.comparable_lanes.items():
        if not all(lane.on_host for lane in parts.values()):
            notes = notes or list(_late_hosts(parts) if key.is_collective else ())
        elif key.is_collective or all(_on_main_thread(s, lane.rows) for s, lane in parts.items()):
            for delay in (d for pace in paces(parts) for d in _delays(pace, key.is_collective)):
                known = worst.setdefault(delay.standing.rank.rank, delay)
                if (delay.is_slow, delay.seconds) > (known.is_slow, known.seconds):
                    worst[delay.standing.rank.rank] = delay
    delays = {rank: round(worst[rank].seconds, 3) for rank in sorted(worst)}
    slow = sorted((d for d in worst.values() if d.is_slow), key=lambda delay: -delay.seconds)
    if not slow:
        return replace(healthy, evidence=healthy.evidence + notes, delays=delays)

    culprits = sorted(delay.standing.rank.rank for delay in slow)
    alike: dict[Stretch, list[Delay]] = defaultdict(list)
    for delay in slow:
        alike[costliest_stretch((delay.standing, delay.rows), delay.typical)].append(delay)
    findings = [_finding(same, stretch) for stretch, same in alike.items()]
    before, after = _ends(next(iter(alike)))
    stretch = f"{before} and {after}" if before != after else f"one call at {before} and the next"
    return Verdict(
        kind="slow",
        culprits=culprits,
        confidence="high",
        summary=f"{ranks_named(culprits)} {agree(culprits, 'keeps', 'keep')} the others waiting"
        f" {slow[0].share:.0%} of the time",
        evidence=findings + healthy.evidence,
        advice=[
            f"Profile {ranks_named(findings[0].ranks)} between {stretch}. If its work is"
            " the same as the others', look at its data, its CPUs and its host."
        ],
        delays=delays,
    )


def _on_main_thread(standing: Standing, rows: Rows) -> bool:
    """A listener waits for as long as the job runs."""
    return all(standing.thread_of(row) == MAIN_THREAD for row in rows[-1:])


def _delays(pace: Pace, is_collective: bool) -> Iterator[Delay]:
    count, stretches = pace.worked.shape
    typical = np.argsort(pace.worked.sum(axis=1))[(count - 1) // 2]
    excess, took = pace.worked - pace.worked[typical], pace.took[typical].sum()
    seconds = excess.sum(axis=1)
    consistent = _stands_out(excess, count)
    # One long pause must not hide a rank that is slow without it too.
    for n in np.flatnonzero(~consistent & (seconds >= LEAST_SHARE * took)).tolist():
        usual = np.minimum(excess[n], np.sort(excess[n])[stretches * 9 // 10 - 1])
        is_costly = usual.sum() >= LEAST_SHARE * (took - seconds[n] + usual.sum())
        consistent[n] = is_costly and usual.sum() >= LEAST_SECONDS and _stands_out(usual, count)
    # Or it is late only now and then, and the typical member never by so much.
    spike = excess.max(axis=1, keepdims=True) / 4
    own, theirs = (excess > spike).sum(axis=1), (excess < -spike).sum(axis=1)
    consistent |= (own >= FEWEST_SPIKES + math.log(count)) & (theirs == 0)
    is_slow = consistent & (seconds >= max(LEAST_SHARE * took, LEAST_SECONDS))
    if not is_collective:  # of a pipeline's stages, only one that never waits sets the pace
        is_slow &= pace.worked.sum(axis=1) >= (1 - LEAST_SHARE) * pace.took.sum(axis=1)
    yardstick = pace.members[typical], pace.rows[typical]
    for n, standing in enumerate(pace.members):
        share = min(float(seconds[n] / took), 1.0) if took else 0.0
        lost = max(float(seconds[n]), 0.0)
        yield Delay(standing, pace.rows[n], yardstick, lost, share, bool(is_slow[n]))


def _stands_out(excess: NDArray[Any], members: int) -> Any:
    """Among many members, some do so by chance."""
    noise = excess.std(axis=-1, ddof=1) * math.sqrt(excess.shape[-1])
    margin = max(LEAST_CONSISTENCY, 1.5 + math.sqrt(2 * math.log(members)))
    return excess.sum(axis=-1) >= noise * margin


def _ends(stretch: Stretch) -> tuple[str, str]:
    """Where the two calls' paths part, since both may go on into one helper."""
    paths = [(*own_frames(stack), framework_frame(stack)) for stack in stretch]
    forks = (pair for pair in zip(*paths, strict=False) if pair[0] != pair[1] and all(pair))
    before, after = next(forks, None) or map(telling_frame, stretch)
    return before.place if before else "one call", after.place if after else "the next"


def _finding(delays: list[Delay], stretch: Stretch) -> Finding:
    worst, ranks = delays[0], sorted(delay.standing.rank.rank for delay in delays)
    text = f"{ranks_named(ranks)}{agree(ranks, f' ({worst.standing.rank.host})', '')} caused"
    text += f" {duration(worst.seconds)} of waiting over {counted(len(worst.rows), 'call')},"
    text += f" mostly after the call at {_ends(stretch)[0]} and before the call"
    last_call = worst.standing.rank.call(int(worst.rows[-1]))
    return Finding("call", sentence(text), ranks, stretch[1], call=last_call)


def _late_hosts(parts: Parts) -> Iterator[Finding]:
    """A host that queues work late has delayed nobody while its GPU still has work to do."""
    rows = common_rows(parts)
    if rows.shape[1] < FEWEST_CALLS:
        return
    members = zip(parts, rows, strict=True)
    issued = np.array([s.columns["issued_ns"][own] / NS - s.offset for s, own in members])
    lags = np.median(issued - np.quantile(issued, 0.5, axis=0, method="lower"), axis=1)
    if late := [s.rank.rank for s, lag in zip(parts, lags, strict=True) if lag >= LEAST_LATENESS]:
        text = f"{ranks_named(late)} {agree(late, 'issues', 'issue')} calls"
        text += f" {duration(lags.max())} later than the others, which alone delays nobody on a GPU"
        yield Finding("note", sentence(text), late)
