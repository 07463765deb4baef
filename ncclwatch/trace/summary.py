"""A node's summary: its ranks' snapshots, cut down to what a live verdict needs."""

import io
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ncclwatch.model.errors import DamagedTraceError
from ncclwatch.model.ops import State
from ncclwatch.trace.notes import Note
from ncclwatch.trace.slots import SLOT
from ncclwatch.trace.snapshot import Snapshot

LATEST_CALLS, CALLS_OF_A_LANE = 128, 4
LATEST_NOTES: dict[int, int] = {Note.SAMPLE: 3, Note.LABELS: 8}
LARGEST_SUMMARY = 1 << 26


def pack_summary(snapshots: Iterable[Snapshot]) -> bytes:
    return zlib.compress(b"".join(_trimmed(snapshot).pack() for snapshot in snapshots))


def unpack_summary(summary: bytes) -> Iterator[Snapshot]:
    try:
        data = zlib.decompressobj().decompress(summary, LARGEST_SUMMARY)
    except zlib.error:
        raise DamagedTraceError("is no summary") from None
    file = io.BytesIO(data)
    while file.tell() < len(data):
        yield Snapshot.read_from(file)


def _trimmed(snapshot: Snapshot) -> Snapshot:
    slots = np.frombuffer(snapshot.slots, SLOT)
    slots = slots[np.argsort(slots["index"])]
    kept = np.arange(len(slots)) >= len(slots) - LATEST_CALLS
    _, lanes = np.unique(slots[["group", "op", "peer"]], return_inverse=True)
    order = np.argsort(lanes, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(lanes[order])) + 1):
        kept[rows[-CALLS_OF_A_LANE:]] = True
        kept[rows[slots["state"][rows] == State.PENDING][:CALLS_OF_A_LANE]] = True
    slots = slots[kept]
    wanted: dict[int, set[int]] = {
        Note.STACK: set(slots["stack"].tolist()),
        Note.SPLITS: set(slots["splits"][-CALLS_OF_A_LANE:].tolist()),
    }
    for kind, count in LATEST_NOTES.items():
        wanted[kind] = set(sorted(snapshot.by_kind()[kind])[-count:])
    notes = {k: data for k, data in snapshot.notes.items() if k[1] in wanted.get(k[0], k[1:])}
    return replace(snapshot, slots=slots.tobytes(), notes=notes)
