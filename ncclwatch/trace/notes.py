"""Notes hold everything that has no fixed size: stacks, groups, errors, samples.

A note is a sealed frame around compressed JSON, known by its kind and id. The highest serial
number wins. A live ring has two areas for them. When one is full, the writer copies what is still
wanted into the other and goes on there, so a kill at any moment leaves every wanted note intact.
"""

import hashlib
import json
import mmap
import struct
import threading
import zlib
from collections.abc import Callable, Iterable
from enum import IntEnum
from itertools import count
from operator import itemgetter
from typing import Any

from ncclwatch.trace.header import CHECKSUM, Header, is_sealed, seal

FRAME = struct.Struct("<IIQQ")  # payload length, kind, id, serial number
LARGEST_PAYLOAD = 1 << 24


class Note(IntEnum):
    PROCESS = 1
    GROUP = 2
    STACK = 3
    SPLITS = 4
    THREAD = 5
    ERROR = 6
    SETUP = 7
    SCRIPT_END = 8
    RECORDING_END = 9
    OWN_STACKS = 10
    RAISED = 17
    LABELS = 18
    # Written by whoever watches the rank:
    SAMPLE = 11
    DEATH = 12
    PAST_STALLS = 13
    OBSERVATION = 14
    FATAL_SIGNAL = 15
    KEPT_SLOT = 16


Key = tuple[int, int]


def encode(value: Any) -> bytes:
    return zlib.compress(json.dumps(value, separators=(",", ":")).encode(), 1)


def decode(payload: bytes) -> Any:
    return json.loads(zlib.decompressobj().decompress(payload, LARGEST_PAYLOAD).decode())


def content_id(payload: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(payload, digest_size=8).digest(), "little") or 1


def frame(key: Key, payload: bytes, serial: int = 0) -> bytes:
    return seal(FRAME.pack(len(payload), *key, serial) + payload)


def pack_notes(notes: dict[Key, bytes]) -> bytes:
    return b"".join(frame(key, payload) for key, payload in notes.items())


def read_notes(*areas: bytes) -> tuple[dict[Key, bytes], int]:
    """The newest payload for each key, and how many bytes follow the areas' last intact frames."""
    found: list[tuple[int, Key, bytes]] = []
    unread = 0
    for area in areas:
        start, size = 0, len(area)
        while (body := start + FRAME.size) < size:
            length, kind, note_id, serial = FRAME.unpack_from(area, start)
            end = body + length + CHECKSUM.size
            if end > size or not is_sealed(area[start:end]):
                break
            found.append((serial, (kind, note_id), area[body : body + length]))
            start = end
        unread += len(area) - start
    found.sort(key=itemgetter(0))
    return {key: payload for _, key, payload in found}, unread


class NoteWriter:
    def __init__(
        self, memory: mmap.mmap, header: Header, wanted: Callable[[], Iterable[Key]]
    ) -> None:
        """`wanted` lists the notes to carry into a fresh area, the most needed first."""
        self.memory = memory
        self.wanted = wanted
        self.area_size = header.note_area_size
        self.area_start = header.notes_offset
        self.other_area_start = header.notes_offset + self.area_size
        self.used = self.area = 0  # `area` counts the switches
        self.stored: dict[Key, bytes] = {}  # what the current area holds
        self.serials = count(1)
        # Re-entrant, because a signal handler may issue a collective in mid-write.
        self.lock = threading.RLock()

    def put(self, kind: Note, note_id: int, value: Any) -> None:
        self.store((kind, note_id), encode(value))

    def store(self, key: Key, payload: bytes) -> None:
        """A note that would crowd out all the others is dropped."""
        if len(payload) > self.area_size // 4:
            return
        with self.lock:
            if self.stored.get(key) == payload:
                return
            if self.used + FRAME.size + len(payload) + CHECKSUM.size > self.area_size:
                self._switch_areas()
            self._write(key, payload)

    def _switch_areas(self) -> None:
        previous, wanted = self.stored, list(self.wanted())
        self.area_start, self.other_area_start = self.other_area_start, self.area_start
        self.stored, self.used, self.area = {}, 0, self.area + 1
        for key in wanted:
            payload = previous.pop(key, None)
            if payload is not None and self.used + len(payload) <= self.area_size // 2:
                self._write(key, payload)

    def _write(self, key: Key, payload: bytes) -> None:
        data = frame(key, payload, next(self.serials))
        size = len(data)
        start = self.area_start + self.used
        self.used += size
        self.memory[start : start + size] = data
        self.stored[key] = payload
