"""Look at the job when something may be wrong: sample it, save it, and judge it."""

import gc
import math
import time

from ncclwatch.diagnosis.engine import Case
from ncclwatch.model.verdict import Verdict
from ncclwatch.sidecar.archive import Archivist
from ncclwatch.sidecar.history import StallHistory, keep_calls
from ncclwatch.sidecar.nodes.liaison import Liaison
from ncclwatch.sidecar.py_spy import find_py_spy
from ncclwatch.sidecar.reactions import abort
from ncclwatch.sidecar.reporter import Reporter
from ncclwatch.sidecar.sampler import sample_processes
from ncclwatch.sidecar.schedule import Checkups, Spell, earliest_stall, idle_spell
from ncclwatch.sidecar.watched_rank import WatchedRank
from ncclwatch.sources.traces import build_job, live_snapshots
from ncclwatch.trace.header import Pulse
from ncclwatch.trace.spool import SAMPLE_REQUEST, Spool

SECONDS_BETWEEN_LOOKS, DEADLINE_SECONDS = 0.5, 1.5
SAVE_PATIENCE, SAVE_PATIENCE_BEFORE_ABORT = 0.3, 30.0


class Inspector:
    def __init__(self, spool: Spool, archivist: Archivist) -> None:
        self.spool, self.archivist, self.info = spool, archivist, spool.info
        self.liaison = Liaison(spool, wants_proof=self.info.abort)
        self.reporter = Reporter(spool, archivist, self.liaison)
        self.announcer = self.reporter.announcer
        self.history, self.checkups = StallHistory(), Checkups()
        self.looked_at = self.sampled_at = 0.0
        self.next_look = math.inf  # when a wait that was short at the last look becomes a stall
        self.sampling_times: list[float] = []
        self.may_abort = self.info.abort
        self.idle: Spell | None = None

    def tick(self, pulses: dict[WatchedRank, Pulse]) -> None:
        now, beats = time.time(), list(pulses.values())
        if self.spool.get(SAMPLE_REQUEST) is not None:
            self._sample(list(pulses), waiting=set())
            self.spool.drop(SAMPLE_REQUEST)
        in_stall = self.announcer.episode is not None
        if not in_stall:
            self._follow_idleness(idle_spell(beats, self.info.stall_seconds, now))
        if (ruling := self.reporter.hear_other_nodes()) and ruling.proven and self.may_abort:
            self.archivist.save(SAVE_PATIENCE_BEFORE_ABORT)
            self.may_abort = False
            abort(list(pulses))
        self.checkups.follow(beats, now)
        stirring = in_stall and self.checkups.changed_at > self.looked_at
        new_stall_at = earliest_stall(beats, self.info.stall_seconds, self.looked_at)
        checkup_at = self.checkups.due_at(self.looked_at)
        due_at = min(new_stall_at, checkup_at, self.next_look, *self.sampling_times)
        if (stirring or now >= due_at) and now - self.looked_at >= SECONDS_BETWEEN_LOOKS:
            began = time.thread_time()
            self._look(list(pulses))
            gc.collect()  # or the copies of the rings would stay until the next look
            self.checkups.cost = time.thread_time() - began

    def finish(self, ranks: list[WatchedRank]) -> Case | None:
        """A job can resolve its stall, or fail, and be over before the next look."""
        if (case := self._read()) is None:
            return None
        verdict = case.verdict
        if self.announcer.episode and not case.failures and verdict.stall is None:
            self._resolve(ranks)
        # Where every rank failed alike, their own output says it all.
        informative = verdict.kind != "crash" or len(verdict.culprits) < case.job.world_size
        if verdict.kind != "healthy" and verdict.confidence != "low" and informative:
            self.reporter.settled(verdict)
        else:
            self.reporter.release_held()
        return case

    def _follow_idleness(self, spell: Spell | None) -> None:
        if spell is None and self.idle:
            self.sampling_times = []
            self.reporter.resumed()
            self.archivist.save(0)  # or the run folder would go on saying that we stand still
        elif spell is not None and spell.began_at > self.sampled_at:
            self.sampling_times = spell.sampling_times()
        self.idle = spell

    def _look(self, ranks: list[WatchedRank]) -> None:
        now = self.looked_at = time.time()
        if (case := self._read()) is None:
            return
        verdict = case.verdict
        is_news = _is_settled(verdict) and not self.announcer.has_told(verdict)
        # Samples show whether a cycle's ranks have other threads that could still break it.
        to_prove = case.blocked.cycles and not self.announcer.has_told(verdict)
        urgent = bool(is_news or to_prove or (verdict.proven and self.may_abort))
        if self._follow_stall(case, ranks, now) or urgent:
            self._sample_and_tell(case, ranks)

    def _follow_stall(self, case: Case, ranks: list[WatchedRank], now: float) -> bool:
        """Whether it is time to sample."""
        graph, announcer = case.stalled, self.announcer
        stall = graph.stall
        due = [wait.since + wait.threshold for wait in graph.scene.waits if wait.can_stall]
        if graph.stalled and stall is None:  # it is unwinding, and may get stuck again
            due.append(now + graph.settled / 4)
        self.next_look = min((at for at in due if at > now), default=math.inf)

        if announcer.episode and not announcer.is_same_stall(stall):
            self.sampling_times = []
            if case.failures:
                return False
            self._resolve(ranks)
        if stall and announcer.episode is None:
            self.sampling_times = Spell(stall.began_at, stall.timeout).sampling_times()
        elif stall and announcer.is_news(list(graph.sinks)):
            self.sampling_times.append(now)
        elif not stall and self.next_look - now < DEADLINE_SECONDS + SECONDS_BETWEEN_LOOKS:
            return False  # sampling an idle rank now would delay the verdict
        return any(at <= now for at in self.sampling_times)

    def _sample(self, ranks: list[WatchedRank], waiting: set[int]) -> None:
        by_pid = {rank.ring.pid: rank for rank in ranks}
        waves = [list(by_pid.keys() - waiting), list(by_pid.keys() & waiting)]
        py_spy = find_py_spy(self.info.py_spy)
        samples = sample_processes(
            waves, py_spy, DEADLINE_SECONDS, lambda n: by_pid[n].own_report()
        )
        for pid, sample in samples.items():
            by_pid[pid].add_sample(sample)

    def _sample_and_tell(self, first: Case, ranks: list[WatchedRank]) -> None:
        if first.disagreement:
            keep_calls(first.disagreement.rows, ranks)
        self._sample(ranks, waiting={wait.waiter.rank.pid for wait in first.blocked.chain})
        now = self.sampled_at = time.time()
        self.sampling_times = [at for at in self.sampling_times if at > now]
        self.archivist.save(SAVE_PATIENCE)
        if stall := first.stalled.stall:
            self.liaison.note_quiet(
                first.job, Spell(stall.began_at, stall.timeout), is_waiting=True
            )
        elif self.idle:
            self.liaison.note_quiet(first.job, self.idle, is_waiting=False)
        # A second reading, so that a passing state, or a suspended job, is not reported.
        suspected = first.verdict.kind != "healthy" or first.blocked.cycles
        if not suspected or (second := self._read()) is None:
            return
        verdict = second.verdict
        if first.stalled.stall and (stall := second.stalled.stall):
            self.reporter.stalled(verdict, stall, now)
            if due_at := self.announcer.due_at():
                self.sampling_times.append(due_at)
        if _is_settled(verdict):
            self.reporter.settled(verdict)
        if verdict.proven and self.may_abort:
            self._abort(verdict, ranks)

    def _abort(self, verdict: Verdict, ranks: list[WatchedRank]) -> None:
        self.archivist.save(SAVE_PATIENCE_BEFORE_ABORT)
        last = self._read()
        if last and last.verdict.proven and last.verdict.culprits == verdict.culprits:
            self.may_abort = False
            abort(ranks)

    def _resolve(self, ranks: list[WatchedRank]) -> None:
        past_stall, text = self.announcer.resolved(time.time())
        self.history.add(past_stall, ranks)
        self.archivist.save(0)
        self.reporter.resumed(text)

    def _read(self) -> Case | None:
        job = build_job(live_snapshots(self.spool), problems=[])
        if job is None:
            return None
        job.path = self.spool.run_folder
        return Case(job)


def _is_settled(verdict: Verdict) -> bool:
    """Whether waiting for the threshold would add nothing."""
    return verdict.proven or verdict.kind in ("mismatch", "crash", "exited", "slow")
