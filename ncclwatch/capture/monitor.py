"""The one thread that ncclwatch runs inside a rank."""

import os
import signal
import threading
import time

from ncclwatch.capture import state
from ncclwatch.capture.call_sites import current_frames, frames_from, raw_stack
from ncclwatch.capture.guard import safely
from ncclwatch.capture.recorder import Recorder
from ncclwatch.capture.script_end import notice_shutdown
from ncclwatch.capture.setup_log import SetupLog
from ncclwatch.capture.verdict_callback import deliver_verdict
from ncclwatch.model.process import OWN_THREAD
from ncclwatch.trace.header import Pulse
from ncclwatch.trace.notes import Note

TICK_SECONDS = 0.25
SLOW_TICK_NS, REFRESH_NS = 900_000_000, 5_000_000_000
QUIET_BEFORE_STACKS_NS = 500_000_000


class Monitor:
    """It keeps the pulse, reads NCCL's progress, and notes the stacks of a rank that is quiet.

    Those stacks stand in where py-spy is denied, or the job is killed before it is sampled.
    """

    def __init__(self, recorder: Recorder, setup_log: SetupLog) -> None:
        self.recorder, self.setup_log, self.journal = recorder, setup_log, recorder.journal
        self.refreshed_ns = self.stacks_ns = 0
        self.is_stopping, self.shortest_timeout = False, 0.0
        self.alarm = threading.Lock()  # much cheaper to wait on than an event
        self.alarm.acquire()
        self.thread = threading.Thread(target=self._run, name=OWN_THREAD, daemon=True)
        self._beat()
        self.thread.start()

    def stop(self) -> None:
        self.is_stopping = True
        self.alarm.release()
        if self.thread.ident != threading.get_ident():
            self.thread.join(timeout=1.0)

    def _run(self) -> None:
        # Signals stay with the user's threads.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while not self.alarm.acquire(timeout=TICK_SECONDS):
            safely(self._tick)
        safely(self.recorder.nccl.poll)
        self.recorder.gil.restore()

    def _tick(self) -> None:
        now = time.time_ns()
        self.recorder.nccl.poll()
        notice_shutdown()
        deliver_verdict()
        if now - self.journal.active_ns > QUIET_BEFORE_STACKS_NS:
            self.recorder.gil.restore()  # a backward pass that failed has left it undone
            if now - self.stacks_ns > SLOW_TICK_NS:
                self.stacks_ns, self.refreshed_ns = now, 0
                self._note_stacks()
        if now - self.refreshed_ns > REFRESH_NS:
            self.refreshed_ns = now
            self.recorder.channels.refresh()
            self.note_timeouts()
        self._beat()

    def note_timeouts(self) -> None:
        timeouts = (channel.note["timeout"] for channel in self.recorder.channels.all())
        self.shortest_timeout = min(filter(None, timeouts), default=0.0)
        self._beat()

    def _beat(self) -> None:
        opened_ns, timeout = self.journal.oldest_open_ns(), self.shortest_timeout
        for setup in list(self.setup_log.open.values()):
            opened_ns = min(filter(None, (opened_ns, int(setup["issued_at"] * 1e9))))
            timeout = min(filter(None, (timeout, setup["timeout"])), default=0.0)
        is_paused = self.is_stopping and state.recorder is None
        times = time.time_ns(), self.recorder.nccl.read_ns, self.journal.active_ns, opened_ns
        self.journal.beat(Pulse(*times, timeout, is_paused))

    def _note_stacks(self) -> None:
        known = {thread.ident: thread for thread in threading.enumerate()}
        # After a fork, `threading` still has the parent's id for the main thread.
        native_ids = {ident: thread.native_id for ident, thread in known.items()}
        native_ids[threading.main_thread().ident] = os.getpid()
        threads = [
            {
                "ident": ident,
                "name": getattr(known.get(ident), "name", ""),
                "native_id": native_ids.get(ident),
                "stack": raw_stack(frames_from(frame)),
            }
            for ident, frame in current_frames().items()
            if ident != self.thread.ident
        ]
        now = time.time()
        sample = {"at": now, "self_reported_at": now, "threads": threads}
        self.journal.keep(Note.OWN_STACKS, 0, sample)
