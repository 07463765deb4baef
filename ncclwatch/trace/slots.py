"""The ring of call records: its writer and its reader.

A slot has two sealed halves. The first says what was issued and never changes. The second says
how it went and is rewritten, so a torn rewrite cannot cost the record itself.
"""

import mmap
import struct
from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from typing import Any, Protocol
from zlib import crc32

import numpy as np

from ncclwatch.model.columns import FIELDS, Column
from ncclwatch.model.ops import DTYPES, OPS, REDUCE_OPS, State
from ncclwatch.trace.header import HEADER_SIZE, SLOT_SIZE, is_sealed, seal

ISSUE_FIELDS = (
    *(("index", "Q"), ("provisional_seq", "q"), ("issued_ns", "q")),
    *(("numel_in", "q"), ("numel_out", "q"), ("thread", "Q"), ("stack", "Q"), ("splits", "Q")),
    *(("tag", "q"), ("group", "I"), ("peer", "i"), ("op", "B"), ("dtype", "B"), ("reduce_op", "H")),
)
OUTCOME_FIELDS = (
    *(("outcome_index", "Q"), ("seq", "q"), ("blocked_ns", "q"), ("finished_ns", "q")),
    *(("state", "H"), ("awaited", "B"), ("overlap", "B")),
)
ISSUE = struct.Struct("<" + "".join(code for _, code in ISSUE_FIELDS))
OUTCOME = struct.Struct("<" + "".join(code for _, code in OUTCOME_FIELDS))
SLOT = np.dtype(
    [
        (name, "<" + code)
        for name, code in (*ISSUE_FIELDS, ("issue_crc", "I"), *OUTCOME_FIELDS, ("outcome_crc", "I"))
    ]
)
pack_outcome = OUTCOME.pack
# These take each block with its checksum.
pack_slot = struct.Struct(f"<{ISSUE.size}sI{OUTCOME.size}sI").pack
pack_second_half = struct.Struct(f"<{OUTCOME.size}sI").pack
OUTCOME_OFFSET = ISSUE.size + 4
SEALED_SLOT = seal(bytes(ISSUE.size)) + seal(bytes(OUTCOME.size))


class Entry(Protocol):
    """A call as the writer sees it."""

    index: int
    seq: int
    blocked_ns: int
    finished_ns: int
    state: int
    awaited: int
    overlap: int
    slot: int
    issue: bytes  # the first half, without its checksum

    @property
    def must_stay(self) -> bool: ...


class SlotWriter:
    """Needs no lock: every step that matters is one bytecode under the GIL."""

    def __init__(self, memory: mmap.mmap, slots: int) -> None:
        self.memory = memory
        self.owners: list[Any] = [None] * slots
        self.turns = count()
        self.skips_left = self.updates = 0

    def append(self, entry: Entry) -> Any:
        """Write a whole record, and return the entry that it replaced, if any."""
        slot = next(self.turns) % len(self.owners)
        if not slot or ((replaced := self.owners[slot]) is not None and replaced.must_stay):
            slot = self._free_slot(slot)
        replaced, self.owners[slot] = self.owners[slot], entry
        entry.slot = slot
        start, issue, outcome = HEADER_SIZE + slot * SLOT_SIZE, entry.issue, _outcome(entry)
        block = pack_slot(issue, crc32(issue), outcome, crc32(outcome))
        self.memory[start : start + SLOT_SIZE] = block
        return replaced

    def update(self, entry: Entry) -> bool:
        """Rewrite the outcome. False if the ring has moved past this record."""
        start = HEADER_SIZE + entry.slot * SLOT_SIZE
        while True:
            self.updates = turn = self.updates + 1
            block = pack_second_half(outcome := _outcome(entry), crc32(outcome))
            if self.owners[entry.slot] is not entry:
                return False
            self.memory[start + OUTCOME_OFFSET : start + SLOT_SIZE] = block
            # Otherwise another thread came in between, and we may have overwritten its news.
            if self.updates == turn:
                return True

    def entries(self) -> Iterator[Any]:
        return (owner for owner in self.owners if owner is not None)

    def _free_slot(self, slot: int) -> int:
        """The ring steps over records that must stay, so a busy group cannot evict a quiet one."""
        while True:
            if slot == 0:
                self.skips_left = len(self.owners) * 3 // 4
            owner = self.owners[slot]
            if owner is None or self.skips_left <= 0 or not owner.must_stay:
                return slot
            self.skips_left -= 1
            slot = next(self.turns) % len(self.owners)


def _outcome(e: Entry) -> bytes:
    return pack_outcome(e.index, e.seq, e.blocked_ns, e.finished_ns, e.state, e.awaited, e.overlap)


def without_unused_slots(ring: bytes) -> bytes:
    used = np.flatnonzero(np.frombuffer(ring, SLOT)["index"])
    return ring[: (int(used[-1]) + 1) * SLOT_SIZE] if len(used) else b""


def find_slot(ring: bytes, index: int) -> bytes | None:
    places = np.flatnonzero(np.frombuffer(ring, SLOT)["index"] == index) * SLOT_SIZE
    return next((ring[start : start + SLOT_SIZE] for start in places), None)


def read_slots(ring: bytes) -> tuple[dict[str, Column], int]:
    """The intact records, oldest first, and the number of damaged ones."""
    slots = np.frombuffer(ring, SLOT)
    fields = {name: slots[name] for name in (*FIELDS, "outcome_index", "provisional_seq")}
    for name in ("index", "op", "dtype", "reduce_op", "state"):  # each is read several times
        fields[name] = fields[name].copy()
    issue_ok, outcome_ok = _check_seals(ring)
    issue_ok &= (fields["op"] < len(OPS)) & (fields["dtype"] < len(DTYPES))
    issue_ok &= fields["reduce_op"] < len(REDUCE_OPS)
    outcome_ok &= (fields["outcome_index"] == fields["index"]) & (fields["state"] < len(State))

    damaged, index = len(slots) - int(np.count_nonzero(issue_ok)), fields["index"]
    if damaged or not (index[1:] > index[:-1]).all():
        rows = np.flatnonzero(issue_ok)
        # A record that the ring rewrote elsewhere can stand twice in a copy taken meanwhile.
        rows = rows[np.unique(index[rows], return_index=True)[1]]
        fields, outcome_ok = {name: field[rows] for name, field in fields.items()}, outcome_ok[rows]
    if not outcome_ok.all():
        fields["seq"] = np.where(outcome_ok, fields["seq"], fields["provisional_seq"])
        for name in ("state", "blocked_ns", "finished_ns", "awaited", "overlap"):
            fields[name] = fields[name] * outcome_ok  # `State.UNKNOWN` is 0
    return fields, damaged


@lru_cache(maxsize=1024)
def _checksum_of_sealed(slot_count: int) -> int:
    """All runs of sealed blocks with the same lengths share one CRC, so one pass clears all."""
    return crc32(SEALED_SLOT * slot_count)


def _check_seals(ring: bytes) -> tuple[Any, Any]:
    slot_count = len(ring) // SLOT_SIZE
    if crc32(ring) == _checksum_of_sealed(slot_count):
        return np.ones(slot_count, bool), np.ones(slot_count, bool)
    view, starts = memoryview(ring), range(0, len(ring), SLOT_SIZE)
    return (
        np.array([is_sealed(view[at : at + OUTCOME_OFFSET]) for at in starts]),
        np.array([is_sealed(view[at + OUTCOME_OFFSET : at + SLOT_SIZE]) for at in starts]),
    )
