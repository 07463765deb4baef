"""Record the time spent inside the calls that make and destroy groups."""

import sys
import time
from collections.abc import Iterable
from itertools import count
from typing import Any

from ncclwatch.capture.call_sites import frames_from, raw_stack
from ncclwatch.capture.guard import describe
from ncclwatch.capture.journal import Journal
from ncclwatch.trace.members import to_runs
from ncclwatch.trace.notes import Note

SETUP_CALLS_KEPT = 64


class SetupLog:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.ids = count(1)
        self.open: dict[int, dict[str, Any]] = {}

    def begin(
        self, function: str, members: Iterable[int], timeout: float | None, is_local: bool
    ) -> int:
        note_id = next(self.ids)
        self.open[note_id] = {
            "function": function,
            "members": to_runs(members),
            "timeout": timeout,
            "is_local": is_local,
            "stack": raw_stack(frames_from(sys._getframe())),
            "issued_at": time.time(),
        }
        self.journal.release(Note.SETUP, note_id - SETUP_CALLS_KEPT)
        self._write(note_id, self.open[note_id])
        return note_id

    def end(self, note_id: int, error: BaseException | None) -> None:
        outcome = {"finished_at": time.time(), "error": describe(error) if error else None}
        self._write(note_id, self.open.pop(note_id) | outcome)

    def _write(self, note_id: int, note: dict[str, Any]) -> None:
        self.journal.keep(Note.SETUP, note_id, note)
        self.journal.active_ns = time.time_ns()
