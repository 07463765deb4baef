"""The sidecar's life: follow the ranks in a spool until they are gone, then save and clean up."""

import math
import select
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ncclwatch.sidecar.archive import Archivist, rescue_abandoned_spools
from ncclwatch.sidecar.inspector import Inspector
from ncclwatch.sidecar.output import in_background, let_go_of_stderr, say
from ncclwatch.sidecar.watched_rank import WatchedRank
from ncclwatch.trace.header import Pulse
from ncclwatch.trace.ring import RingFile
from ncclwatch.trace.spool import Spool, locked
from ncclwatch.views.terminal import printable

TICK_SECONDS = 0.25
GRACE_SECONDS = 2.0
SLOW_SAVE_PATIENCE, LAST_WORDS_PATIENCE = 30.0, 60.0


class Watcher:
    def __init__(self, spool: Spool) -> None:
        self.spool = spool
        self.archivist = Archivist(spool)
        self.inspector = Inspector(spool, self.archivist)
        self.ranks: dict[str, WatchedRank] = {}
        self.saved_once = self.has_failed = False
        self.leave_at = math.inf

    def run(self) -> None:
        # Schedulers signal every process of a job, and the ranks' end is still to be recorded.
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._leave_soon)
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
        in_background(lambda: rescue_abandoned_spools(self.spool), patience=0)
        while time.monotonic() < self.leave_at:
            if pulses := self._pulses():
                with self._inspecting():
                    self.inspector.tick(pulses)
                self._sleep()
            elif self._wind_up():
                return
        self.archivist.save(GRACE_SECONDS / 2)

    @contextmanager
    def _inspecting(self) -> Iterator[None]:
        """A fault in our diagnosis must not cost the evidence."""
        try:
            yield
        except Exception as error:
            if not self.has_failed:
                self.has_failed = True
                say(
                    printable(f"ncclwatch: the live verdict failed, and the job runs on: {error!r}")
                )

    def _leave_soon(self, *_: object) -> None:
        self.leave_at = min(self.leave_at, time.monotonic() + GRACE_SECONDS)
        self.archivist.save(0)

    def _pulses(self) -> dict[WatchedRank, Pulse]:
        """Those of the ranks that are alive and recording."""
        names = self.spool.ring_names()
        for moved in self.ranks.keys() - names:
            self.ranks.pop(moved).close()
        for name in names:
            if name not in self.ranks:
                self.ranks[name] = WatchedRank(RingFile(self.spool.path / name))
        deaths = [rank.check_for_death() for rank in self.ranks.values()]
        pulses = {}
        for rank in self.ranks.values():
            with suppress(FileNotFoundError):
                if not rank.dead and not (pulse := rank.ring.pulse()).paused:
                    pulses[rank] = pulse
        # The first save gives the run its folder. After a death, we may be killed with the rest.
        if pulses and (any(deaths) or (not self.saved_once and self.spool.get("run"))):
            self.saved_once = True
            self.archivist.save(0)
        return pulses

    def _all_pulses(self) -> dict[str, Pulse]:
        return {name: rank.ring.pulse() for name, rank in self.ranks.items()}

    def _sleep(self) -> None:
        """A rank's death wakes us at once, while its exit status can still be read."""
        deaths = select.poll()
        for rank in self.ranks.values():
            if rank.pidfd is not None:
                deaths.register(rank.pidfd)
        deaths.poll(TICK_SECONDS * 1000)

    def _wind_up(self) -> bool:
        """False if a rank has joined or resumed meanwhile."""
        case = None
        with self._inspecting():
            case = self.inspector.finish(list(self.ranks.values()))
            crashed_early = case and case.verdict.kind == "crash" and not self.spool.get("run")
            if crashed_early and self._others_come():
                return False
        saved_pulses = self._all_pulses()
        saving = self.archivist.save(GRACE_SECONDS)
        if not saving.done.is_set():
            let_go_of_stderr()
            saving.done.wait(SLOW_SAVE_PATIENCE)
        last_words = case and self.inspector.liaison.last_words(case)
        with locked(self.spool.path.parent, patience=0.5):
            if self._pulses() or saved_pulses != self._all_pulses():
                return False
            if saving.succeeded:
                self.spool.remove()
        if last_words:
            let_go_of_stderr()
            in_background(last_words, LAST_WORDS_PATIENCE)
        return True

    def _others_come(self) -> bool:
        """A rank can crash while the others are still importing torch."""
        deadline = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < deadline and not self._pulses():
            self._sleep()
        return bool(self._pulses())
