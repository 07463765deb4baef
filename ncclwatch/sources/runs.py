"""Find the runs behind a path: stored in folders, or still in this node's spools."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ncclwatch.model.errors import EvidenceError
from ncclwatch.model.run_name import RUN_NAME
from ncclwatch.trace.decoder import expecting_valid_notes
from ncclwatch.trace.header import HEADER_SIZE, SIGNATURE, Header
from ncclwatch.trace.notes import Note
from ncclwatch.trace.ring import RING_SUFFIX
from ncclwatch.trace.snapshot import SNAPSHOT_SUFFIX, Snapshot
from ncclwatch.trace.spool import Spool

LIVE_VERDICT, ATTACH_PREFIX = "live-verdict.txt", "attach-"
TRACE_SUFFIXES = (SNAPSHOT_SUFFIX, RING_SUFFIX)
FILES_TRIED, DEEPEST_COPY = 4, 3


@dataclass
class Run:
    path: Path  # its folder, a folder that holds its nodes' copies, or a single trace file
    spools: list[Spool] = field(default_factory=list)
    copies: list[Path] = field(default_factory=list)

    @property
    def folders(self) -> list[Path]:
        return self.copies or [self.path]

    @cached_property
    def files(self) -> list[Path]:
        if self.path.is_file():
            return [self.path]
        return [one / name for one in self.folders for name in _trace_names(one)]

    def live_verdict(self) -> str | None:
        """The job-wide one, if the run was on several nodes and ended in a stall."""
        for folder in self.folders:
            with suppress(OSError):
                lines = (folder / LIVE_VERDICT).read_text(errors="replace").splitlines()
                return "\n".join(line for line in lines if line.isprintable())
        return None

    @cached_property
    def first_process(self) -> dict[str, Any]:
        for path in self.files[:FILES_TRIED]:
            with suppress(OSError, EvidenceError), expecting_valid_notes():
                return dict(Snapshot.read(path).note(Note.PROCESS))
        return {}

    def is_attached(self) -> bool:
        return bool(self.first_process.get("attached"))

    @cached_property
    def started_ns(self) -> int:
        """Not from the folder's name, which is in local time and may have been changed."""
        starts = self._starts()
        if self.folders[0].name.startswith(ATTACH_PREFIX):  # it is used again, so the last counts
            starts = iter(sorted(starts, reverse=True))
        # A run that cannot be read must still win over an older one that can.
        return next(starts, 0) or (self.path.stat().st_mtime_ns if self.path.exists() else 0)

    def _starts(self) -> Iterator[int]:
        for path in [*self.files, *(ring.path for s in self.spools for ring in s.rings())]:
            with suppress(OSError, EvidenceError), path.open("rb") as file:
                yield Header.unpack(file.read(HEADER_SIZE)).started_ns


def find_runs(given: Path, spool_dir: Path | None, is_deep: bool = False) -> list[Run]:
    """Oldest first. A deep search also finds the output folders of several nodes, side by side."""
    path = Path(os.path.realpath(given))
    runs = [Run(path)] if path.is_file() else _runs_under(path, spool_dir, is_deep)
    return sorted(runs, key=lambda run: run.started_ns)


def is_trace(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(SIGNATURE)) == SIGNATURE or path.suffix in TRACE_SUFFIXES


def _runs_under(path: Path, spool_dir: Path | None, is_deep: bool) -> list[Run]:
    runs: dict[Path, Run] = {}
    for folder, spool in _spools_for(path, spool_dir):
        runs.setdefault(folder, Run(folder)).spools.append(spool)
    if path in runs or _trace_names(path):
        return [runs.get(path, Run(path))]
    for folder in _folders_with_traces(path, DEEPEST_COPY if is_deep else 1):
        runs.setdefault(folder, Run(folder))
    return _with_copies_joined(list(runs.values()), path)


def _folders_with_traces(top: Path, depth: int) -> Iterator[Path]:
    if not depth or not top.is_dir():
        return
    with os.scandir(top) as entries:
        folders = [top / entry.name for entry in entries if os.path.isdir(entry)]
    for folder in folders:
        with suppress(PermissionError):  # another user's run
            if _trace_names(folder):
                yield folder
            elif folder.name[0] != "." and not folder.is_symlink():
                yield from _folders_with_traces(folder, depth - 1)


def _with_copies_joined(runs: list[Run], top: Path) -> list[Run]:
    """Folders that were copied from several nodes hold one run between them."""
    by_id: dict[object, list[Run]] = defaultdict(list)
    for run in runs:
        # A folder that still has its run's name needs no reading.
        named = RUN_NAME.fullmatch(run.path.name)
        by_id[named[0] if named else str(run.first_process.get("run") or run.path)].append(run)
    return [
        Run(top, [s for run in same for s in run.spools], [run.path for run in same])
        if len(same) > 1
        else same[0]
        for same in by_id.values()
    ]


def _spools_for(path: Path, spool_dir: Path | None) -> Iterator[tuple[Path, Spool]]:
    for spool in Spool.on_this_node(spool_dir):
        with suppress(FileNotFoundError):  # its sidecar has just saved and removed it
            folder = Path(os.path.realpath(spool.run_folder))
            if path in (folder, folder.parent):
                spool.let_sidecar_finish()
                if spool.rings():
                    yield folder, spool


def _trace_names(folder: Path) -> list[str]:
    with suppress(NotADirectoryError, FileNotFoundError), os.scandir(folder) as entries:
        wanted = (e for e in entries if e.name.endswith(TRACE_SUFFIXES))
        return sorted(entry.name for entry in wanted if entry.name[0] != "." and entry.is_file())
    return []
