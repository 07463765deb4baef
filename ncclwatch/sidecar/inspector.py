"""Look at the job when it may be stalled: sample it, save it, and give the live verdict."""

import math
import time

from ncclwatch.diagnosis.clocks import clock_offsets
from ncclwatch.diagnosis.engine import diagnose
from ncclwatch.diagnosis.graph import WaitGraph
from ncclwatch.model.job import Job
from ncclwatch.sidecar.announcer import Announcer
from ncclwatch.sidecar.archive import Archivist
from ncclwatch.sidecar.history import StallHistory
from ncclwatch.sidecar.output import say
from ncclwatch.sidecar.py_spy import find_py_spy
from ncclwatch.sidecar.sampler import DEADLINE_SECONDS, sample_ranks
from ncclwatch.sidecar.schedule import Spell, earliest_stall, idle_spell
from ncclwatch.sidecar.watched_rank import WatchedRank
from ncclwatch.sources.traces import build_job, live_snapshots
from ncclwatch.trace.header import Pulse
from ncclwatch.trace.spool import Spool

SECONDS_BETWEEN_LOOKS = 0.5
SAVE_PATIENCE = 0.3


class Inspector:
    def __init__(self, spool: Spool, archivist: Archivist) -> None:
        self.spool, self.archivist, self.info = spool, archivist, spool.info
        self.announcer, self.history = Announcer(), StallHistory()
        self.looked_at = self.sampled_at = 0.0
        self.next_look = math.inf  # when a wait that was short at the last look becomes a stall
        self.sampling_times: list[float] = []
        self.was_idle = False
        self.activity_seen: list[tuple[int, int]] = []

    def tick(self, pulses: dict[WatchedRank, Pulse]) -> None:
        now, beats = time.time(), list(pulses.values())
        in_stall = self.announcer.episode is not None
        if not in_stall:
            self._follow_idleness(idle_spell(beats, self.info.stall_seconds, now))
        activity = [(pulse.active_ns, pulse.oldest_open_ns) for pulse in beats]
        stirring = in_stall and activity != self.activity_seen
        new_stall_at = earliest_stall(beats, self.info.stall_seconds, self.looked_at)
        due_at = min(new_stall_at, self.next_look, *self.sampling_times)
        if (stirring or now >= due_at) and now - self.looked_at >= SECONDS_BETWEEN_LOOKS:
            self.activity_seen = activity
            self._look(list(pulses))

    def finish(self, ranks: list[WatchedRank]) -> None:
        """A stall can resolve just before the job ends."""
        if self.announcer.episode and (job := self._load()) and diagnose(job).kind == "healthy":
            self._resolve(ranks)

    def _follow_idleness(self, spell: Spell | None) -> None:
        if spell is None and self.was_idle:
            self.sampling_times = []
            self.archivist.save(0)  # or the run folder would go on saying that we stand still
        elif spell is not None and spell.began_at > self.sampled_at:
            self.sampling_times = spell.sampling_times()
        self.was_idle = spell is not None

    def _look(self, ranks: list[WatchedRank]) -> None:
        now = self.looked_at = time.time()
        if (job := self._load()) is None:
            return
        graph = WaitGraph(job, clock_offsets(job))
        stall, announcer = graph.stall, self.announcer
        due = [wait.since + wait.threshold for wait in graph.waits if wait.can_stall]
        if graph.stalled and stall is None:  # it is unwinding, and may get stuck again
            due.append(now + graph.settled / 4)
        self.next_look = min((at for at in due if at > now), default=math.inf)

        if announcer.episode and not announcer.is_same_stall(stall):
            self.sampling_times = []
            if stall is None and diagnose(job).kind != "healthy":
                return  # it ended in a failure, which the verdict has already explained
            self._resolve(ranks)
        if stall and announcer.episode is None:
            self.sampling_times = Spell(stall.began_at, stall.timeout).sampling_times()
        elif stall and announcer.is_news(list(graph.sinks)):
            self.sampling_times.append(now)
        elif not stall and self.next_look - now < DEADLINE_SECONDS + SECONDS_BETWEEN_LOOKS:
            return  # sampling an idle rank now would delay the verdict
        if any(at <= now for at in self.sampling_times):
            self._sample_and_tell(graph, ranks)

    def _sample_and_tell(self, graph: WaitGraph, ranks: list[WatchedRank]) -> None:
        waiting = {wait.waiter.rank.pid for wait in graph.chain}
        sample_ranks(
            suspects=[rank for rank in ranks if rank.ring.pid not in waiting],
            others=[rank for rank in ranks if rank.ring.pid in waiting],
            py_spy=find_py_spy(self.info.py_spy),
        )
        now = self.sampled_at = time.time()
        self.sampling_times = [at for at in self.sampling_times if at > now]
        self.archivist.save(SAVE_PATIENCE)
        # A second reading, so that a job which was only suspended as a whole is not reported.
        if graph.stall and (job := self._load()) and (verdict := diagnose(job)).stall:
            if text := self.announcer.stalled(verdict, verdict.stall, now):
                say(text)
            elif due_at := self.announcer.due_at():
                self.sampling_times.append(due_at)

    def _resolve(self, ranks: list[WatchedRank]) -> None:
        past_stall, text = self.announcer.resolved(time.time())
        self.history.add(past_stall, ranks)
        self.archivist.save(0)
        if text:
            say(text)

    def _load(self) -> Job | None:
        job = build_job(live_snapshots(self.spool), problems=[])
        if job is not None:
            job.path = self.spool.run_folder
        return job
