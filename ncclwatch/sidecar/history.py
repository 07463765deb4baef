"""What the rings would soon forget: stalls that resolved, and calls that silently mismatched."""

from ncclwatch.diagnosis.standing import Standing
from ncclwatch.model.job import PastStall
from ncclwatch.sidecar.watched_rank import WatchedRank
from ncclwatch.trace.members import to_runs
from ncclwatch.trace.notes import Note, decode
from ncclwatch.trace.slots import find_slot
from ncclwatch.trace.snapshot import Snapshot

LATEST_KEPT = 20


class StallHistory:
    def __init__(self) -> None:
        self.count = 0
        self.stalls: list[PastStall] = []

    def add(self, stall: PastStall, ranks: list[WatchedRank]) -> None:
        self.count += 1
        stalls = [*self.stalls, stall]
        longest = max(stalls, key=lambda past: past.seconds)
        self.stalls = list(dict.fromkeys([longest, *stalls[-LATEST_KEPT:]]))
        plain = [vars(past) | {"waited_for": to_runs(past.waited_for)} for past in self.stalls]
        for rank in ranks:
            rank.note(Note.PAST_STALLS, 0, {"count": self.count, "stalls": plain})


def keep_calls(rows: dict[Standing, int], ranks: list[WatchedRank]) -> None:
    """Only finished ones: a copy of an open call would stay open for ever."""
    records = {standing.rank.pid: standing.columns.at(row) for standing, row in rows.items()}
    for rank in ranks:
        record = records.get(rank.ring.pid)
        if record is None or not record["finished_ns"]:
            continue
        snapshot = Snapshot.take(rank.ring)
        for kind, note_id in ((Note.STACK, record["stack"]), (Note.SPLITS, record["splits"])):
            if payload := snapshot.notes.get((kind, int(note_id))):
                rank.note(kind, int(note_id), decode(payload))
        if slot := find_slot(snapshot.slots, int(record["index"])):
            rank.note(Note.KEPT_SLOT, 0, slot.hex())
