"""Save a spool's rings to its run folder."""

import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from ncclwatch.model.errors import EvidenceError
from ncclwatch.sidecar.output import in_background, say
from ncclwatch.sources.runs import LIVE_VERDICT
from ncclwatch.sources.traces import live_snapshots
from ncclwatch.trace.notes import Note
from ncclwatch.trace.snapshot import SNAPSHOT_SUFFIX, Snapshot
from ncclwatch.trace.spool import Spool, locked, replace_file
from ncclwatch.views.terminal import printable


def save(spool: Spool) -> None:
    snapshots = list(live_snapshots(spool))
    # A script that only had a launcher's variables set was never a distributed job.
    if not any(_joined_or_crashed(snapshot) for _, snapshot in snapshots):
        return
    folder = spool.run_folder
    with suppress(OSError):
        spool.set("saved-as", folder.name)
    folder.mkdir(parents=True, exist_ok=True)
    for ring, snapshot in snapshots:
        process, token = snapshot.note(Note.PROCESS), ring.stem.rpartition("-")[2]
        host = re.sub(r"[^\w.-]", "_", process["host"])
        name = f"rank{process['rank']}-{host}-{process['pid']}-{token}{SNAPSHOT_SUFFIX}"
        replace_file(folder / name, snapshot.pack())


def _joined_or_crashed(snapshot: Snapshot) -> bool:
    raised = "exception" in (snapshot.note(Note.SCRIPT_END) or {})
    telling = (Note.SETUP, Note.GROUP, Note.FATAL_SIGNAL)
    return raised or any(kind in telling for kind, _ in snapshot.notes)


@dataclass
class Saving:
    done: threading.Event = field(default_factory=threading.Event)
    succeeded: bool = False


class Archivist:
    """Saves in the background, one save at a time, and complains once."""

    def __init__(self, spool: Spool) -> None:
        self.spool = spool
        self.turn = threading.Lock()
        self.queued: Saving | None = None
        self.complained = False

    def save(self, patience: float) -> Saving:
        """Save all that the spool holds now, waiting at most `patience` seconds for it."""
        saving = self.queued
        if saving is None:
            saving = self.queued = Saving()
            in_background(partial(self._save_in_turn, saving), patience=0)
        saving.done.wait(patience)
        return saving

    def keep_live_verdict(self, report: str | None) -> None:
        """This node's own traces may not be enough to tell it again."""

        def write() -> None:
            path = self.spool.run_folder / LIVE_VERDICT
            with self.turn, suppress(OSError):
                replace_file(path, report.encode()) if report else path.unlink()

        in_background(write, patience=0.1)

    def _save_in_turn(self, saving: Saving) -> None:
        with self.turn:
            self.queued = None
            try:
                save(self.spool)
                saving.succeeded = True
            except OSError as error:
                self._complain(error)
            finally:
                saving.done.set()

    def _complain(self, error: OSError) -> None:
        if not self.complained:
            self.complained = True
            kept = f"They stay in {self.spool.path}, where `ncclwatch analyze` finds them."
            say(printable(f"ncclwatch: cannot save the traces: {error}. {kept}"))


def rescue_abandoned_spools(own: Spool) -> None:
    """Save and remove what was left behind by jobs that were killed along with their sidecar."""
    for spool in Spool.all_under(own.path.parent):
        with suppress(OSError, EvidenceError):
            if spool.is_watched() or any(ring.process_alive() for ring in spool.rings()):
                continue
            with locked(own.path.parent):  # a rank may be making it this very moment
                abandoned = not spool.is_watched()
            if abandoned:
                save(spool)
                spool.remove()
