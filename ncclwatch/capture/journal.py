"""One rank's ring, as the hooks write to it."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ncclwatch.capture.guard import describe
from ncclwatch.model.ops import State
from ncclwatch.trace.header import PULSE_OFFSET, PULSE_SIZE, Pulse
from ncclwatch.trace.notes import Key, Note, NoteWriter
from ncclwatch.trace.ring import map_new_ring
from ncclwatch.trace.slots import SlotWriter

if TYPE_CHECKING:
    from ncclwatch.capture.channels import Channel, Lane

NO_BACKWARD = -1


class LiveCall:
    """A call while the ring holds it. It refers to no tensor, `Work` or group."""

    __slots__ = (
        *("awaited", "backward", "overlap"),
        *("blocked_ns", "channel", "finished_ns", "followed", "from_cpp", "index", "issue"),
        *("issued_ns", "lane", "seq", "slot", "splits_id", "stack_id", "state", "thread"),
    )
    index: int
    seq: int
    issued_ns: int
    blocked_ns: int  # since when a thread has been inside the call or its wait; 0 if none is
    finished_ns: int
    state: int
    awaited: int
    overlap: int  # how many calls were issued between it and its wait; 0 if unknown
    backward: int  # the id of the backward pass that issued it
    slot: int
    issue: bytes
    channel: Channel
    lane: Lane
    thread: int
    stack_id: int
    splits_id: int
    from_cpp: bool  # torch's C++ will wait for it, out of our sight
    followed: bool  # a callback will tell when it is over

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
        call.finished_ns, call.state = time.time_ns(), outcome
        self.active_ns = call.finished_ns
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
            yield Note.STACK, call.stack_id
            yield Note.THREAD, call.thread
            if call.must_stay:
                yield Note.SPLITS, call.splits_id
                yield Note.ERROR, call.index
