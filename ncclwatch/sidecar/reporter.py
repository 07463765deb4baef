"""Print and post verdicts: this node's own, or the job-wide one where that says more."""

import time
from dataclasses import replace

from ncclwatch.model.verdict import Stall, Verdict
from ncclwatch.sidecar.announcer import Announcer
from ncclwatch.sidecar.archive import Archivist
from ncclwatch.sidecar.nodes.liaison import Liaison
from ncclwatch.sidecar.nodes.rounds import Ruling
from ncclwatch.sidecar.output import say
from ncclwatch.sidecar.reactions import alert, alert_message
from ncclwatch.trace.spool import Spool
from ncclwatch.views.terminal import FULL_REPORT, closing_line, render


class Reporter:
    def __init__(self, spool: Spool, archivist: Archivist, liaison: Liaison) -> None:
        self.spool, self.archivist, self.liaison = spool, archivist, liaison
        self.announcer = Announcer()
        self.has_ruling = False
        self.held: Verdict | None = None  # until the other nodes have been asked

    def stalled(self, verdict: Verdict, stall: Stall, now: float) -> None:
        self._tell(verdict, self.announcer.stalled(verdict, stall, now))

    def settled(self, verdict: Verdict) -> None:
        self._tell(verdict, self.announcer.settled(verdict))

    def hear_other_nodes(self) -> Ruling | None:
        ruling = self.liaison.poll()
        if ruling is None or ruling.kind == "healthy":
            if not self.liaison.may_know_better:
                self.release_held()
            return None
        was_held, self.held = self.held, None
        is_new = self.announcer.is_new(ruling.kind, ruling.culprits)
        if is_new or was_held or (ruling.kind == "unknown" and not self.has_ruling):
            say(f"{ruling.report}\n{closing_line(self.spool.run_folder)}")
            alert(self.spool, ruling.message)
        self.has_ruling = True
        self.archivist.keep_live_verdict(ruling.report)
        return ruling

    def release_held(self) -> None:
        verdict, self.held = self.held, None
        if verdict is not None:
            stall = verdict.stall
            stall = stall and replace(stall, seconds=time.time() - stall.began_at)
            self._say(verdict, render(replace(verdict, stall=stall), FULL_REPORT))

    def resumed(self, text: str | None = None) -> None:
        if text and not self.held:
            say(text)
        self.liaison.note_resumed()
        if self.has_ruling:
            self.announcer.forget()
            self.archivist.keep_live_verdict(None)
        self.held, self.has_ruling = None, False

    def _tell(self, verdict: Verdict, text: str | None) -> None:
        if text and verdict.kind == "unknown" and self.liaison.may_know_better:
            self.held = verdict
        elif text:
            self.held = None
            self._say(verdict, text)

    def _say(self, verdict: Verdict, text: str) -> None:
        say(text)
        alert(self.spool, alert_message(verdict, text))
