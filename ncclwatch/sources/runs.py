"""Find the runs behind a path: stored in folders, or still in this node's spools."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ncclwatch.model.errors import EvidenceError
from ncclwatch.trace.decoder import expecting_valid_notes
from ncclwatch.trace.header import HEADER_SIZE, SIGNATURE, Header
from ncclwatch.trace.notes import Note
from ncclwatch.trace.ring import RING_SUFFIX
from ncclwatch.trace.snapshot import SNAPSHOT_SUFFIX, Snapshot
from ncclwatch.trace.spool import Spool, spool_root

FINAL_SAVE_PATIENCE = 3.0


@dataclass
class Run:
    path: Path  # its folder, or a single trace file
    spools: list[Spool] = field(default_factory=list)

    def files(self) -> list[Path]:
        return [self.path] if self.path.is_file() else _trace_files(self.path)

    def is_attached(self) -> bool:
        for path in self.files()[:1]:
            with suppress(OSError, EvidenceError), expecting_valid_notes():
                return bool(Snapshot.read(path).note(Note.PROCESS).get("attached"))
        return False

    def started_ns(self) -> int:
        """Not from the folder's name, which is in local time and may have been changed."""
        for path in [*self.files(), *(ring.path for s in self.spools for ring in s.rings())]:
            with suppress(OSError, EvidenceError), path.open("rb") as file:
                return Header.unpack(file.read(HEADER_SIZE)).started_ns
        # A run that cannot be read must still win over an older one that can.
        return self.path.stat().st_mtime_ns if self.path.exists() else 0


def find_runs(given: Path, spool_dir: Path | None) -> list[Run]:
    """Oldest first."""
    path = Path(os.path.realpath(given))
    runs = [Run(path)] if path.is_file() else _runs_under(path, spool_dir)
    return sorted(runs, key=Run.started_ns)


def is_trace(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(SIGNATURE)) == SIGNATURE or path.suffix in (
            SNAPSHOT_SUFFIX,
            RING_SUFFIX,
        )


def _runs_under(path: Path, spool_dir: Path | None) -> list[Run]:
    runs: dict[Path, Run] = {}
    for folder, spool in _spools_for(path, spool_dir):
        runs.setdefault(folder, Run(folder)).spools.append(spool)
    if path in runs or _trace_files(path):
        return [runs.get(path, Run(path))]
    for folder in path.iterdir() if path.is_dir() else ():
        with suppress(PermissionError):  # another user's run
            if _trace_files(folder):
                runs.setdefault(folder, Run(folder))
    return list(runs.values())


def _spools_for(path: Path, spool_dir: Path | None) -> Iterator[tuple[Path, Spool]]:
    for spool in Spool.all_under(spool_root(spool_dir)):
        with suppress(FileNotFoundError):  # its sidecar has just saved and removed it
            folder = Path(os.path.realpath(spool.run_folder))
            if path in (folder, folder.parent):
                _let_sidecar_finish(spool)
                if spool.rings():
                    yield folder, spool


def _let_sidecar_finish(spool: Spool) -> None:
    """Right after a job ends, its sidecar is about to add how each rank died."""
    deadline = time.monotonic() + FINAL_SAVE_PATIENCE
    while time.monotonic() < deadline and spool.is_watched():
        if any(ring.process_alive() for ring in spool.rings()):
            return
        time.sleep(0.01)


def _trace_files(folder: Path) -> list[Path]:
    names = os.listdir(folder) if folder.is_dir() else []
    wanted = (n for n in names if n.endswith((SNAPSHOT_SUFFIX, RING_SUFFIX)) and n[0] != ".")
    return [path for name in sorted(wanted) if (path := folder / name).is_file()]
