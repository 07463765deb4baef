"""The stalls that resolved, which the rings soon forget."""

from ncclwatch.model.job import PastStall
from ncclwatch.sidecar.watched_rank import WatchedRank
from ncclwatch.trace.members import to_runs
from ncclwatch.trace.notes import Note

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
