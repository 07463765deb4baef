"""One rank's process, and the notes that the sidecar keeps beside its ring."""

import fcntl
import os
import select
import struct
import time
from contextlib import suppress
from itertools import count
from typing import Any

from ncclwatch.model.job import NS
from ncclwatch.trace.notes import Key, Note, encode, pack_notes
from ncclwatch.trace.ring import RingFile
from ncclwatch.trace.snapshot import Snapshot
from ncclwatch.trace.spool import replace_file

SAMPLES_KEPT = 12
FROZEN_AFTER_SECONDS = 0.9
# From <linux/pidfd.h>: the mask is the first field of `struct pidfd_info`, the status its last.
PIDFD_GET_INFO, PIDFD_INFO_EXIT, PIDFD_INFO = 0xC040FF0B, 8, struct.Struct("=Q52xi")


class WatchedRank:
    def __init__(self, ring: RingFile) -> None:
        self.ring = ring
        self.notes: dict[Key, bytes] = {}
        self.sample_ids = count()
        self.dead = self.seen_alive = False
        self.pidfd: int | None = None
        self.exit_poll = select.poll()
        with suppress(OSError, AttributeError):  # before Linux 5.3, polling has to do
            self.pidfd = os.pidfd_open(ring.pid)
            self.exit_poll.register(self.pidfd)
        if not ring.process():
            self.close()  # the pid may be another process's by now

    def check_for_death(self) -> bool:
        """True once, when the process has just been found dead."""
        if self.seen_alive and self.pidfd is not None and not self.exit_poll.poll(0):
            return False  # much cheaper than reading /proc
        process = self.ring.process()
        if self.dead or (process and process.alive):
            self.seen_alive = True
            return False
        self.dead = True
        status = process.wait_status if process else self._status_after_reaping()
        exit_code = None if status is None else os.waitstatus_to_exitcode(status)
        if self.seen_alive or exit_code is not None:
            self.note(Note.DEATH, 0, {"at": time.time(), "exit_code": exit_code})
        self.close()
        return True

    def own_report(self) -> dict[str, Any]:
        """Whether its Python threads still run, and the stacks that it has noted itself."""
        snapshot = Snapshot.take(self.ring)
        frozen = time.time() - snapshot.pulse.heartbeat_ns / NS > FROZEN_AFTER_SECONDS
        report = snapshot.note(Note.OWN_STACKS)
        if report is None or report["at"] < snapshot.pulse.active_ns / NS:
            return {"frozen": frozen, "threads": []}
        return {"frozen": frozen, "threads": report["threads"], "self_reported_at": report["at"]}

    def add_sample(self, sample: dict[str, Any]) -> None:
        sample_id = next(self.sample_ids)
        self.notes.pop((Note.SAMPLE, sample_id - SAMPLES_KEPT), None)
        self.note(Note.SAMPLE, sample_id, sample)

    def note(self, kind: Note, note_id: int, value: Any) -> None:
        self.notes[kind, note_id] = encode(value)
        with suppress(OSError):  # a full spool costs this note, not the watch
            replace_file(self.ring.watcher_notes, pack_notes(self.notes))

    def close(self) -> None:
        if self.pidfd is not None:
            os.close(self.pidfd)
            self.pidfd = None

    def _status_after_reaping(self) -> int | None:
        with suppress(OSError):  # Linux 6.15
            if self.pidfd is not None:
                info = fcntl.ioctl(self.pidfd, PIDFD_GET_INFO, PIDFD_INFO.pack(PIDFD_INFO_EXIT, 0))
                mask, status = PIDFD_INFO.unpack(info)
                return status if mask & PIDFD_INFO_EXIT else None
        return None
