"""A snapshot is what a run folder stores for one process: its ring, compacted, with what the
sidecar saw of it."""

import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ncclwatch.model.errors import DamagedTraceError
from ncclwatch.trace.fatal import LONGEST_DUMP, fatal_signal_note
from ncclwatch.trace.header import HEADER_SIZE, PULSE_OFFSET, SLOT_SIZE, Header, Pulse
from ncclwatch.trace.notes import Key, Note, decode, encode, pack_notes, read_notes
from ncclwatch.trace.ring import RingFile
from ncclwatch.trace.slots import without_unused_slots

SNAPSHOT_SUFFIX = ".trace"


@dataclass
class Snapshot:
    started_ns: int
    pulse: Pulse
    slots: bytes
    notes: dict[Key, bytes]

    @classmethod
    def read(cls, path: Path) -> "Snapshot":
        """Read a stored snapshot, or a live ring as it stands."""
        with path.open("rb") as file:
            return cls.read_from(file)

    @classmethod
    def read_from(cls, file: IO[bytes]) -> "Snapshot":
        start, head = file.tell(), file.read(HEADER_SIZE)
        header = Header.unpack(head)
        # Slots come first, so every note that they refer to is already there to be read.
        slots = file.read(header.notes_offset - HEADER_SIZE)
        areas = [file.read(header.note_area_size) for _ in range(header.note_areas)]
        if file.tell() - start < header.file_size:
            raise DamagedTraceError("is cut short; copy it again")
        notes, unread = read_notes(*areas)
        if header.note_areas > 1:
            slots, fatal = without_unused_slots(slots), fatal_signal_note(file.read(LONGEST_DUMP))
            notes |= {(Note.FATAL_SIGNAL, 0): encode(fatal)} if fatal else {}
        elif unread:
            raise DamagedTraceError("has damaged notes; copy it again")
        return cls(header.started_ns, Pulse.unpack(head), slots, notes)

    @classmethod
    def take(cls, ring: RingFile) -> "Snapshot":
        observed_at, process = time.time(), ring.process()
        snapshot = cls.read(ring.path)
        with suppress(FileNotFoundError):
            snapshot.notes |= read_notes(ring.watcher_notes.read_bytes())[0]
        state = process.state if process and process.alive else None
        snapshot.notes[Note.OBSERVATION, 0] = encode({"at": observed_at, "state": state})
        return snapshot

    def note(self, kind: Note) -> Any:
        """The value of a note that stands at most once, or None."""
        payload = self.notes.get((kind, 0))
        return None if payload is None else decode(payload)

    def by_kind(self) -> dict[int, dict[int, bytes]]:
        """The payloads of each kind, by id."""
        payloads: dict[int, dict[int, bytes]] = defaultdict(dict)
        for (kind, note_id), payload in self.notes.items():
            payloads[kind][note_id] = payload
        return payloads

    def pack(self) -> bytes:
        notes = pack_notes(self.notes)
        header = Header(len(self.slots) // SLOT_SIZE, len(notes), 1, self.started_ns)
        pulse = self.pulse.pack().ljust(HEADER_SIZE - PULSE_OFFSET, b"\0")
        return header.pack() + pulse + self.slots + notes
