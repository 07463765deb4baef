"""The exchange between nodes. A node that waits opens a round, every quiet node posts its summary,
and the opener posts the verdict. So each node writes and reads once, and only one reads them all.
"""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ncclwatch.diagnosis.engine import Case
from ncclwatch.model.errors import EvidenceError
from ncclwatch.model.job import Job
from ncclwatch.model.wording import ranks_named
from ncclwatch.sidecar.nodes.boards import Board
from ncclwatch.sidecar.reactions import alert_message
from ncclwatch.sources.traces import build_job, live_snapshots
from ncclwatch.trace.notes import Note
from ncclwatch.trace.snapshot import Snapshot
from ncclwatch.trace.spool import Spool
from ncclwatch.trace.summary import pack_summary, unpack_summary
from ncclwatch.views.terminal import printable, render

# The first round is the shortest, so that a lost node is told of soon.
ROUND_SECONDS = (6.0, 12.0, 24.0)
CLOCK_ERROR_SECONDS = 0.3
LAST_WORDS = "ended"
NO_ANSWER = (
    "Check that the node of {who} is up and can be reached, and that ncclwatch is enabled there."
    " A node whose ranks are all still making calls does not answer either."
)


class Ruling(NamedTuple):
    """A job-wide verdict, as it came over the board."""

    kind: str
    culprits: tuple[int, ...]
    proven: bool
    is_complete: bool  # every rank was heard
    report: str
    message: str  # for `on_verdict`

    @classmethod
    def parse(cls, data: bytes) -> "Ruling":
        is_complete, message = json.loads(data)
        told = json.loads(message)
        # Anyone on the network can write to the store.
        report = "\n".join(map(printable, told["report"].splitlines()))
        culprits = tuple(map(int, told["culprits"]))
        return cls(
            str(told["kind"]), culprits, told["proven"] is True, is_complete, report, message
        )


def own_summary(spool: Spool) -> bytes:
    return pack_summary(snapshot for _, snapshot in live_snapshots(spool))


class Rounds:
    """One node's part, for as long as it stays at the board."""

    def __init__(self, board: Board, spool: Spool, world_size: int) -> None:
        self.board, self.spool, self.world_size = board, spool, world_size
        self.number, self.seen_at = 0, 0.0
        self.is_open = self.is_leading = False
        self.rounds_seen = 0
        self.heard: list[Snapshot] = []
        self.ended: list[Snapshot] = []

    def step(self, may_open: bool) -> Ruling | None:
        board, now = self.board, time.monotonic()
        if (latest := board.latest_round()) != self.number:
            ruling = self._ruling()  # the next round may follow at once
            self._enter(latest, is_leading=False)
            return ruling
        patience = ROUND_SECONDS[min(self.rounds_seen, len(ROUND_SECONDS)) - 1]
        is_due = not self.is_open or now - self.seen_at > 2 * ROUND_SECONDS[-1]  # its opener died
        if self.is_leading:
            self.heard += _snapshots(board.news(f"summaries-{latest}"))
            self.ended += _snapshots(board.news(LAST_WORDS))
            if now - self.seen_at > patience or not self._unheard():
                self._rule()
        elif may_open and is_due and board.claim(latest + 1):
            self._enter(latest + 1, is_leading=True)
            board.clear(f"verdict-{latest - 1}")
        return self._ruling()

    def _enter(self, number: int, is_leading: bool) -> None:
        self.number, self.seen_at, self.is_leading = number, time.monotonic(), is_leading
        # A verdict from before this node came is about an earlier moment.
        self.is_open, self.heard = not self.board.news(f"verdict-{number}"), []
        if self.is_open:
            self.rounds_seen += 1
            self.board.post(f"summaries-{number}", own_summary(self.spool))

    def _ruling(self) -> Ruling | None:
        for message in self.board.news(f"verdict-{self.number}") if self.is_open else ():
            self.is_open = False
            with suppress(ValueError, TypeError, KeyError, AttributeError):
                return Ruling.parse(message)
        return None

    def _unheard(self) -> bool:
        ranks = {snapshot.note(Note.PROCESS)["rank"] for snapshot in self.heard + self.ended}
        return not ranks.issuperset(range(self.world_size))

    def _rule(self) -> None:
        named = ((Path("a summary"), snapshot) for snapshot in self.heard + self.ended)
        job = build_job(named, problems=[]) or Job(self.world_size, {})
        case = Case(job)
        verdict = case.verdict
        if not _is_one_moment(case):
            self.give_up()
            return
        if missing := job.missing_ranks:
            who = ranks_named(missing)
            advice = [NO_ANSWER.format(who=who)] if verdict.kind == "unknown" else verdict.advice
            verdict = replace(verdict, advice=advice, notices=[f"No answer came from {who}."])
        message = alert_message(replace(verdict, path=self.spool.run_folder), render(verdict))
        self._close(json.dumps([not missing, message]).encode())

    def give_up(self) -> None:
        """With no verdict, so that the next round can begin."""
        if self.is_leading:
            self._close(b"")

    def _close(self, message: bytes) -> None:
        self.board.post(f"verdict-{self.number}", message)
        self.board.clear(f"summaries-{self.number}")
        self.is_leading = False


def _is_one_moment(case: Case) -> bool:
    """Summaries come seconds apart. They must show a moment at which all stood as they do."""
    involved = {wait.rank for wait in (*case.stalled.chain, *case.blocked.chain)}
    involved.update(case.verdict.culprits, case.stalled.sinks)
    everyone = case.stalled.scene.everyone
    living = [everyone[number] for number in involved if everyone[number].rank.is_live]
    last_move = max((standing.active_at for standing in living), default=0.0)
    return all(s.rank.observed_at - s.offset > last_move + CLOCK_ERROR_SECONDS for s in living)


def _snapshots(summaries: list[bytes]) -> Iterator[Snapshot]:
    for summary in summaries:
        with suppress(EvidenceError):
            yield from unpack_summary(summary)
