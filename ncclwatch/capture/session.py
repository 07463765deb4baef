"""The life of one rank's ring: made, moved to its run, paused and resumed."""

import json
import os
import socket
import sys
import time
from contextlib import suppress
from itertools import count

import torch

from ncclwatch.capture import state
from ncclwatch.capture.fatal_signals import leave_fatal_signals, watch_fatal_signals
from ncclwatch.capture.identity import Identity, Run
from ncclwatch.capture.journal import Journal
from ncclwatch.capture.labels import write_labels
from ncclwatch.capture.monitor import Monitor
from ncclwatch.capture.placement import placed
from ncclwatch.capture.rank_hooks import install_rank_hooks
from ncclwatch.capture.recorder import Recorder
from ncclwatch.capture.script_end import watch_script_end
from ncclwatch.capture.setup_log import SetupLog
from ncclwatch.capture.sidecar_launch import allow_sampling_by
from ncclwatch.model.options import Options
from ncclwatch.trace.header import Pulse
from ncclwatch.trace.notes import Note
from ncclwatch.trace.ring import RingFile
from ncclwatch.trace.spool import STORE_ADDRESS


class Session:
    def __init__(self, options: Options, identity: Identity, hint: str, run: Run | None) -> None:
        install_rank_hooks()  # first, so that a torch which they do not fit leaves no file
        self.options, self.identity, self.hint, self.run = options, identity, hint, run
        self.ring_name = RingFile.name_for_this_process()
        self.channel_ids, self.call_indexes, self.label_ids = count(1), count(1), count(1)
        self.monitor: Monitor | None = None
        self.sidecar_pid = 0
        with placed(options, hint, identity.rank, run and run.id) as self.spool:
            # Under another name until it is complete, since the sidecar may be looking.
            draft = self.spool.path / f".{self.ring_name}"
            self.journal = Journal(draft, options.ring_calls)
            self._describe_process()
            draft.rename(self.spool.path / self.ring_name)
        self.setup_log = SetupLog(self.journal)
        watch_script_end()

    def record(self, identity: Identity, run: Run | None) -> None:
        """Begin or resume recording, or take in what is now known about the run."""
        install_rank_hooks()
        self.identity, self.run = identity, run or self.run
        self._describe_process()
        run_id = self.run.id if self.run else None
        with placed(self.options, self.hint, identity.rank, run_id, self.spool) as spool:
            ring = self.spool.path / self.ring_name
            if ring.exists():
                ring.rename(spool.path / self.ring_name)
            else:  # saved and removed while we were paused
                draft = spool.path / f".{self.ring_name}"
                self.journal.copy_to(draft)
                draft.rename(spool.path / self.ring_name)
            self.spool = spool
            watch_fatal_signals(spool.path / self.ring_name)
            if state.recorder is None:
                self.journal.keep(Note.RECORDING_END, 0, None)
                state.recorder = Recorder(self.journal, self.channel_ids, self.call_indexes)
                self.monitor = Monitor(state.recorder, self.setup_log)
                write_labels()
        state.recorder.channels.generation = self.run.generation if self.run else 0
        self.sidecar_pid = int(spool.get("sidecar") or 0)
        allow_sampling_by(self.sidecar_pid)

    def note_store(self, host: str, port: int) -> None:
        with suppress(OSError):  # a full spool costs only the exchange between nodes
            self.spool.set(STORE_ADDRESS, json.dumps([host, port]))

    def match_world(self, late: bool = False, timeout: float | None = None) -> None:
        if self.monitor is not None:
            self.monitor.recorder.channels.match_world(late, timeout)
            # The rank may freeze before the next beat, and the sidecar needs its timeouts.
            self.monitor.note_timeouts()

    def pause(self, reason: str) -> None:
        monitor, state.recorder = self.monitor, None
        self.stop_monitor()
        leave_fatal_signals()
        self.journal.keep(Note.RECORDING_END, 0, reason)
        self.journal.beat(Pulse(heartbeat_ns=time.time_ns(), paused=True))
        self.journal.open_calls.clear()
        if monitor is not None:
            monitor.recorder.channels.retire_all()

    def stop_monitor(self) -> None:
        monitor, self.monitor = self.monitor, None
        if monitor is not None:
            monitor.stop()

    def leave_in_child(self) -> None:
        """After a fork: the ring is the parent's, and the sidecar may want our stack."""
        self.journal.memory.close()
        leave_fatal_signals()
        allow_sampling_by(self.sidecar_pid)

    def _describe_process(self) -> None:
        process = {
            **self.identity._asdict(),
            "run": self.run.id if self.run else None,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "parent_pid": os.getppid(),
            "launch_hint": self.hint,
            "script": getattr(sys.modules.get("__main__"), "__file__", None),
            "stall_seconds": self.options.stall_seconds,
            "torch": str(torch.__version__),
        }
        self.journal.keep(Note.PROCESS, 0, process)
