"""When this node goes to the board, and what it brings back. It never blocks the sidecar."""

import math
import queue
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import closing, suppress
from dataclasses import dataclass, field

from ncclwatch.diagnosis.engine import Case
from ncclwatch.model.errors import EvidenceError
from ncclwatch.model.job import Job
from ncclwatch.sidecar.announcer import Routine
from ncclwatch.sidecar.nodes.boards import Address, open_board, remove_board
from ncclwatch.sidecar.nodes.rounds import LAST_WORDS, Rounds, Ruling, own_summary
from ncclwatch.sidecar.schedule import Spell
from ncclwatch.trace.spool import Spool

POLL_SECONDS, STAY_SECONDS = 0.25, 120.0
# Until it has a whole verdict, a node that stays quiet looks in again: others may begin to wait.
AWAY_SECONDS, LOOK_SECONDS = 45.0, 10.0
# How long a node keeps an answer that says nothing to itself, for the sake of the job-wide one.
HOLD_SECONDS, HOLD_SHARE_OF_TIMEOUT = 10.0, 0.4


@dataclass
class Visit:
    """One stall or idle spell of this node."""

    spell: Spell
    place: Hashable
    world_size: int
    holds_until: float
    is_waiting: bool = False
    leaves_at: float = 0.0
    returns_at: float = math.inf
    is_over: bool = False
    thread: threading.Thread | None = None
    rulings: "queue.SimpleQueue[Ruling]" = field(default_factory=queue.SimpleQueue)


class Liaison:
    def __init__(self, spool: Spool, wants_proof: bool) -> None:
        """With `wants_proof`, a proven hang is read a second time."""
        self.spool, self.wants_proof = spool, wants_proof
        self.routine = Routine()
        self.visit: Visit | None = None

    def note_quiet(self, job: Job, spell: Spell, is_waiting: bool) -> None:
        """The node has just been sampled, because it waits or idles."""
        if not job.missing_ranks or not self.spool.get("run"):
            return
        now = time.time()
        if self.visit is None:
            place = frozenset(int(s) for r in job.ranks.values() for s in r.columns["stack"][-1:])
            self.visit = Visit(spell, (place, is_waiting), job.world_size, math.inf)
        visit = self.visit
        due_at = max(now, self.routine.due_at(visit.place, visit.spell))
        if is_waiting and not visit.is_waiting:
            hold = min(HOLD_SECONDS, HOLD_SHARE_OF_TIMEOUT * (spell.timeout or math.inf))
            visit.is_waiting, visit.holds_until = True, due_at + hold
        visit.leaves_at = due_at + STAY_SECONDS

    def note_resumed(self) -> None:
        if visit := self.visit:
            self.visit, visit.is_over = None, True
            self.routine.add(visit.place, time.time() - visit.spell.began_at)

    @property
    def may_know_better(self) -> bool:
        return self.visit is not None and time.time() < self.visit.holds_until

    def poll(self) -> Ruling | None:
        if (visit := self.visit) is None:
            return None
        if time.time() >= visit.returns_at:
            visit.returns_at, visit.leaves_at = math.inf, time.time() + LOOK_SECONDS
        is_due = self.routine.due_at(visit.place, visit.spell) <= time.time() < visit.leaves_at
        if is_due and not (visit.thread and visit.thread.is_alive()):
            visit.thread = threading.Thread(target=self._attend, args=(visit,), daemon=True)
            visit.thread.start()
        return None if visit.rulings.empty() else visit.rulings.get()

    def last_words(self, case: Case) -> Callable[[], None] | None:
        """What is left to do once the ranks have ended and the spool is gone."""
        job, address = case.job, Address.of(self.spool)
        if self.visit:
            self.visit.is_over = True
        if not job.missing_ranks or address is None:
            return None
        # Other nodes may yet wait because of what happened here.
        is_cause = case.verdict.kind in ("crash", "exited", "mismatch", "deadlock")
        summary = own_summary(self.spool) if is_cause else None

        def leave() -> None:
            with suppress(OSError):
                if summary is None:
                    remove_board(address)
                elif board := open_board(address, job.world_size):
                    with closing(board):
                        board.post(LAST_WORDS, summary)

        return leave

    def _attend(self, visit: Visit) -> None:
        is_settled = False
        try:
            address = Address.of(self.spool)
            if address and (board := open_board(address, visit.world_size)):
                with closing(board):
                    is_settled = self._take_part(Rounds(board, self.spool, visit.world_size), visit)
        except (OSError, ValueError, EvidenceError):
            pass  # the store's host may be the very node that died
        finally:
            visit.leaves_at = visit.holds_until = 0.0
            visit.returns_at = math.inf if is_settled else time.time() + AWAY_SECONDS

    def _take_part(self, rounds: Rounds, visit: Visit) -> bool:
        """Whether it ends with a verdict that every node had a part in."""
        previous: Ruling | None = None
        while not visit.is_over and (time.time() < visit.leaves_at or rounds.is_open):
            if ruling := rounds.step(may_open=visit.is_waiting):
                is_confirmed = bool(previous and previous.proven and previous[:2] == ruling[:2])
                visit.rulings.put(ruling._replace(proven=ruling.proven and is_confirmed))
                needs_proof = ruling.proven and self.wants_proof and not is_confirmed
                if ruling.is_complete and not needs_proof:
                    return True
                previous = ruling
            if time.time() > visit.leaves_at + STAY_SECONDS / 4:
                break
            time.sleep(POLL_SECONDS)
        rounds.give_up()
        return False
