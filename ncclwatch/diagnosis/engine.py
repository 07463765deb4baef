"""Judge a job: ask each kind of fault in turn, the earliest cause first."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from ncclwatch.diagnosis.bare_stacks import describe_stacks
from ncclwatch.diagnosis.by_error import find_known_error, find_unowned_error
from ncclwatch.diagnosis.clocks import ROUGH_SECONDS, clock_offsets
from ncclwatch.diagnosis.crash import describe_crash, unwinding_into
from ncclwatch.diagnosis.deadlock import find_deadlock
from ncclwatch.diagnosis.device import find_device
from ncclwatch.diagnosis.disagreements import Disagreement, first_disagreement
from ncclwatch.diagnosis.exited import find_exited
from ncclwatch.diagnosis.failures import failures_in, first_of_each_rank, was_aborted_by_backend
from ncclwatch.diagnosis.first_failure import crashes_in
from ncclwatch.diagnosis.graph import WaitGraph
from ncclwatch.diagnosis.group_setup import find_unequal_groups
from ncclwatch.diagnosis.healthy import describe_healthy
from ncclwatch.diagnosis.merging import followed_by, together
from ncclwatch.diagnosis.mismatch import describe_mismatch, traced_to_divergence
from ncclwatch.diagnosis.quotes import with_quotes
from ncclwatch.diagnosis.scene import Scene
from ncclwatch.diagnosis.situation import situation_of
from ncclwatch.diagnosis.slow import judge_pace
from ncclwatch.diagnosis.standing import Standing
from ncclwatch.diagnosis.startup import find_startup
from ncclwatch.diagnosis.straggler import find_straggler, find_straggler_of_killed_job
from ncclwatch.diagnosis.transport import find_broken_connection, find_transport
from ncclwatch.diagnosis.unknown import describe_unknown
from ncclwatch.model.calls import SetupCall
from ncclwatch.model.collector import no_garbage_collection
from ncclwatch.model.job import Job
from ncclwatch.model.thresholds import PROOF_SECONDS
from ncclwatch.model.verdict import Verdict

JUST_BEFORE = 5e-6
UNEXPLAINED = ("transport", "unknown")


@no_garbage_collection()
def diagnose(job: Job) -> Verdict:
    case = Case(job)
    return replace(case.verdict, situation=situation_of(case.verdict, case.telling_graph))


class Case:
    """
    Attributes:
        stalled: The job just before its first failure, or as last seen, at its own thresholds.
        blocked: The same moment, with the short threshold that is enough for a proof.
        fallen: Each rank just before its own first failure, with every wait however short.
    """

    def __init__(self, job: Job) -> None:
        self.job, self.offsets = job, clock_offsets(job)
        self.failures = failures_in(job, self.offsets)
        self.crashes = crashes_in(job, self.failures)
        first = self.failures[0] if self.failures else None
        moments = dict.fromkeys(job.ranks, first.at - JUST_BEFORE) if first else None
        # A call that ran out of its own time limit was a stall, however short the limit.
        patience = 0.9 * ((first and first.timed_out_after) or float("inf"))
        self.stalled = WaitGraph(Scene(job, self.offsets, moments), patience)
        scene = self.stalled.scene
        may_wait = all(scene.standings[rank].open_queues for rank in self.stalled.sinks)
        if may_wait and not self.stalled.cycles and scene.has_idle_queues:
            replayed = WaitGraph(Scene(job, self.offsets, moments, replay=True), patience)
            self.stalled = replayed if replayed.cycles and not replayed.sinks else self.stalled
        self.blocked = WaitGraph(self.stalled.scene, min(patience, PROOF_SECONDS))

    @cached_property
    def fallen(self) -> WaitGraph:
        if not self.failures:
            return self.blocked
        firsts = first_of_each_rank(self.failures).items()
        moments = {rank: f.at - JUST_BEFORE for rank, f in firsts if not f.after_clean_end}
        return WaitGraph(Scene(self.job, self.offsets, moments), patience=0)

    @property
    def telling_graph(self) -> WaitGraph:
        """The one that the verdict rests on."""
        if self.verdict.kind in ("crash", "exited", "mismatch", "transport"):
            return self.fallen
        return next((g for g in (self.stalled, self.blocked) if g.chain), self.fallen)

    @cached_property
    def disagreement(self) -> Disagreement | None:
        found = first_disagreement(self.fallen.scene)
        # What ranks call after a failure says nothing of its cause.
        for first in self.failures[:1]:
            is_exact = len(self.offsets) == 1 and first.is_timed_exactly
            if found and found.at > first.at + (0 if is_exact else ROUGH_SECONDS):
                return None
        return found

    @cached_property
    def verdict(self) -> Verdict:
        verdict = (
            self._mismatch()
            or self._crash(only_if_unprovoked=True)
            or self._hang()
            or self._crash(only_if_unprovoked=False)
            or find_startup(self.stalled, self.failures)
            or find_known_error(self.job, self.failures)
            or find_broken_connection(self.fallen, self.failures)
            or find_straggler_of_killed_job(self.stalled, self.failures)
            or describe_stacks(self.job)
            or describe_unknown(self.stalled, self.failures)
            or judge_pace(self.stalled.scene, describe_healthy(self.job))
        )
        verdict = with_quotes(self._unequal_groups(verdict) or verdict, self.job)
        if not any(rank.has_durations for rank in self.job.ranks.values()):
            verdict = replace(verdict, stall=None)  # nothing says when it began
        return replace(verdict, path=self.job.path, notices=self.job.notices)

    def _unequal_groups(self, verdict: Verdict) -> Verdict | None:
        """Only for a hang that nothing else explains, since many jobs get away with it."""
        in_setup = any(isinstance(wait.entry, SetupCall) for wait in self.stalled.chain)
        is_suspect = in_setup if verdict.kind == "deadlock" else verdict.kind in UNEXPLAINED
        has_hung = verdict.stall or any(failure.echo for failure in self.failures[:1])
        found = find_unequal_groups(self.job) if has_hung and is_suspect else None
        return found and replace(found, stall=verdict.stall, proven=verdict.proven)

    def _mismatch(self) -> Verdict | None:
        if (found := self.disagreement) is None:
            return None
        mismatch = describe_mismatch(self.fallen, found, self.failures)
        if crash := self._unwinding(found.rows.items(), mismatch):
            return crash
        if mismatch.stall:
            return self._with_stragglers(mismatch, found.key.members)
        return followed_by(mismatch, self._hang() or self._crash(only_if_unprovoked=True))

    def _crash(self, only_if_unprovoked: bool) -> Verdict | None:
        """Watchdogs and launchers end ranks because of a hang, and so can a waiter's own timer."""
        if not self.crashes:
            return None
        first = self.crashes[0]
        waited = any(wait.rank == first.rank for wait in self.stalled.stalled)
        killed = first.ending is not None and first.ending.from_outside
        may_follow = waited or killed or first.after_clean_end or was_aborted_by_backend(first)
        if only_if_unprovoked and may_follow:
            return None
        if waited and self.stalled.stall:
            return None
        return self._with_stragglers(describe_crash(self.fallen, self.crashes, self.failures), ())

    def _hang(self) -> Verdict | None:
        exited = find_exited(self.fallen, self.failures)
        proof = find_deadlock(self.blocked)
        deadlock = proof if proof and proof.confidence == "high" else find_deadlock(self.stalled)
        straggler = find_straggler(self.stalled, but=exited.culprits if exited else ())
        device = find_device(self.stalled, self.failures)
        found = [verdict for verdict in (exited, deadlock, straggler, device) if verdict]
        if not found:
            unowned = None if self.crashes else find_unowned_error(self.job, self.failures)
            return unowned or find_transport(self.stalled, self.failures)
        hang = together(found)
        graph = self.fallen if exited else self.blocked
        in_cycle = (w for w in graph.chain if deadlock and w.rank in deadlock.culprits)
        calls = ((w.waiter, w.entry) for w in in_cycle if isinstance(w.entry, int))
        if crash := self._unwinding(calls, hang):
            return crash
        return traced_to_divergence(graph, hang)

    def _unwinding(self, calls: Iterable[tuple[Standing, int]], hang: Verdict) -> Verdict | None:
        """A call from a `finally` block is out of place because of the exception before it."""
        raised = [failure for call in calls if (failure := unwinding_into(*call))]
        if not raised:
            return None
        crash = describe_crash(self.fallen, raised, self.failures)
        return replace(crash, stall=hang.stall, proven=hang.proven)

    def _with_stragglers(self, verdict: Verdict, involved: Iterable[int]) -> Verdict:
        """Add ranks that hold others up in calls which that fault does not touch."""
        graph = WaitGraph(self.fallen.scene)
        touched = {
            *involved,
            *verdict.culprits,
            *(failure.rank for failure in self.failures if failure.echo),
        }
        others = (
            rank for rank, wait in graph.sinks.items() if not touched.isdisjoint(wait.holders)
        )
        straggler = find_straggler(graph, but={*touched, *others})
        return together([verdict, straggler]) if straggler else verdict
