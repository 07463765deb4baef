"""The start of a trace file: what it is, how it is laid out, and the rank's pulse."""

import struct
from typing import NamedTuple
from zlib import crc32

from ncclwatch.model.errors import DamagedTraceError, NewerTraceError, NotATraceError

SIGNATURE = b"\x89NCCLW\r\n"
VERSION = 1
HEADER_SIZE = 128
SLOT_SIZE = 128
PULSE_OFFSET = 64
LARGEST_FILE = 1 << 29

CHECKSUM = struct.Struct("<I")
pack_checksum = CHECKSUM.pack
HEADER = struct.Struct("<8sIIIIq")
PULSE = struct.Struct("<qqqqdI")
PULSE_SIZE = PULSE.size + CHECKSUM.size
# The CRC-32 of any block that ends in its own CRC-32.
SEALED = 0x2144DF1C


def seal(block: bytes) -> bytes:
    return block + pack_checksum(crc32(block))


def is_sealed(block: bytes | memoryview) -> bool:
    return crc32(block) == SEALED


class Header(NamedTuple):
    slots: int
    note_area_size: int
    note_areas: int  # two in a live ring, one in a snapshot
    started_ns: int

    @property
    def notes_offset(self) -> int:
        return HEADER_SIZE + self.slots * SLOT_SIZE

    @property
    def file_size(self) -> int:
        return self.notes_offset + self.note_area_size * self.note_areas

    def pack(self) -> bytes:
        return seal(HEADER.pack(SIGNATURE, VERSION, *self)).ljust(PULSE_OFFSET, b"\0")

    @classmethod
    def unpack(cls, data: bytes) -> "Header":
        if not data.startswith(SIGNATURE):
            raise NotATraceError("is not an ncclwatch trace")
        if len(data) < HEADER_SIZE:
            raise DamagedTraceError("is cut short; copy it again")
        _, version, *fields = HEADER.unpack_from(data)
        if version > VERSION:
            raise NewerTraceError(
                f"has trace format {version}, and this release reads up to {VERSION};"
                " upgrade ncclwatch"
            )
        header = cls(*fields)
        if not is_sealed(data[: HEADER.size + CHECKSUM.size]) or header.note_areas not in (1, 2):
            raise DamagedTraceError("has a damaged header; copy it again")
        if header.file_size > LARGEST_FILE:
            raise DamagedTraceError(f"is over the limit of {LARGEST_FILE >> 20} MiB for one rank")
        return header


class Pulse(NamedTuple):
    """The little that the sidecar needs to read from a rank that is doing well."""

    heartbeat_ns: int = 0
    device_read_ns: int = 0
    active_ns: int = 0  # when a call last began or ended
    oldest_open_ns: int = 0  # when the oldest call not known to be over began; 0 if none
    shortest_timeout: float = 0.0  # 0 while the rank is in no group
    paused: bool = False  # recording has ended, though the process may run on

    def pack(self) -> bytes:
        return seal(PULSE.pack(*self))

    @classmethod
    def unpack(cls, head: bytes) -> "Pulse":
        block = head[PULSE_OFFSET : PULSE_OFFSET + PULSE_SIZE]
        return cls(*PULSE.unpack_from(block)) if is_sealed(block) else cls()
