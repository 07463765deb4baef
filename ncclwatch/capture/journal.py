"""One rank's ring, as the hooks write to it."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ncclwatch.capture.guard import describe
from ncclwatch.model.ops import Awaited, State
from ncclwatch.trace.header import PULSE_OFFSET, PULSE_SIZE, Pulse
from ncclwatch.trace.notes import Key, Note, NoteWriter
from ncclwatch.trace.ring import map_new_ring
from ncclwatch.trace.slots import SlotWriter

if TYPE_CHECKING:
    from ncclwatch.capture.call_sites import Site
    from ncclwatch.capture.channels import Channel, Lane

NO_BACKWARD = -1
PENDING, AT_ONCE = State.PENDING.value, Awaited.AT_ONCE.value


class LiveCall:
    """A call while the ring holds it. It refers to no tensor, `Work` or group."""

    __slots__ = (
        *("awaited", "backward", "blocked_ns", "channel", "finished_ns", "followed", "index"),
        *("is_sync", "issue", "issued_ns", "lane", "overlap", "seq", "site", "slot"),
        *("splits_id", "state", "thread"),
    )
    slot: int
    issue: bytes
    is_sync: bool  # it counts as waited for from its launch, which saves two writes

    def __init__(
        self,
        index: int,
        seq: int,
        now_ns: int,
        channel: Channel,
        lane: Lane,
        thread: int,
        site: Site,
        splits_id: int,
        backward: int,
    ) -> None:
        self.index, self.seq, self.issued_ns = index, seq, now_ns
        self.channel, self.lane, self.thread = channel, lane, thread
        self.site, self.splits_id = site, splits_id
        self.backward = backward  # the id of the backward pass that issued it
        self.blocked_ns = now_ns  # since when a thread is inside the call or its wait; 0 if none is
        self.finished_ns = 0
        self.state: int = PENDING
        self.awaited: int = AT_ONCE
        self.overlap = 0  # how many calls were issued between it and its wait; 0 if unknown
        self.followed = False  # a callback will tell when it is over

    @property
    def must_stay(self) -> bool:
        return self.lane.latest is self or (self.blocked_ns > 0 and not self.finished_ns)


class Journal:
    def __init__(self, path: Path, slots: int) -> None:
        self.memory, header = map_new_ring(path, slots)
        self.slots = SlotWriter(self.memory, slots)
        self.notes = NoteWriter(self.memory, header, self._wanted_notes)
        self.kept: dict[Key, None] = {}
        self.open_calls: dict[int, int] = {}  # index to issue time, oldest first
        self.active_ns, self.latest_index = header.started_ns, 0

    def keep(self, kind: Note, note_id: int, value: Any) -> None:
        """Write a note that stays until it is released."""
        self.kept[kind, note_id] = None
        self.notes.put(kind, note_id, value)

    def release(self, kind: Note, note_id: int) -> None:
        self.kept.pop((kind, note_id), None)

    def add(self, call: LiveCall) -> None:
        self.open_calls[call.index] = call.issued_ns
        self.active_ns, self.latest_index = call.blocked_ns, call.index
        if replaced := self.slots.append(call):
            self.open_calls.pop(replaced.index, None)

    def close(self, call: LiveCall, outcome: State, error: BaseException | None = None) -> None:
        if call.finished_ns:
            return
        if error is not None:
            self.notes.put(Note.ERROR, call.index, describe(error))
        call.state = outcome
        call.finished_ns = self.active_ns = time.time_ns()
        self.open_calls.pop(call.index, None)
        self.slots.update(call)

    def oldest_open_ns(self) -> int:
        # Copied in one step, since other threads add to it.
        return next(iter(self.open_calls.copy().values()), 0)

    def beat(self, pulse: Pulse) -> None:
        self.memory[PULSE_OFFSET : PULSE_OFFSET + PULSE_SIZE] = pulse.pack()

    def copy_to(self, path: Path) -> None:
        """Go on in a new file with the same content."""
        memory, _ = map_new_ring(path, len(self.slots.owners))
        memory[:] = self.memory[:]
        self.memory = self.slots.memory = self.notes.memory = memory

    def _wanted_notes(self) -> Iterator[Key]:
        yield from list(self.kept)
        calls = sorted(self.slots.entries(), key=lambda call: (not call.must_stay, -call.index))
        for call in calls:
            yield Note.GROUP, call.channel.id
            yield Note.STACK, call.site.id
            yield Note.THREAD, call.thread
            if call.must_stay:
                yield Note.SPLITS, call.splits_id
                yield Note.ERROR, call.index
