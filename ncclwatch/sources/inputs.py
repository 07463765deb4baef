"""Sort the paths that a user gives into runs of traces, dumps and logs, by their content."""

import os
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ncclwatch.model.errors import EvidenceError
from ncclwatch.model.options import read_options
from ncclwatch.sources.dumps.decoding import looks_like_dump
from ncclwatch.sources.files import STANDARD_INPUT, opened
from ncclwatch.sources.runs import LIVE_VERDICT, TRACE_SUFFIXES, Run, find_runs, is_trace

HEAD_BYTES = 512
LOG_NAME = re.compile(
    r"(?i)\.(log|out|err|txt|[oe]\d+)(\.\d+)?(\.gz)?$|^std(out|err)|^[^.]*(log|rank)[^.]*$"
)
ATTEMPT_FOLDER = re.compile(r"attempt_(\d+)")
MOST_FILES, DEEPEST_FOLDER = 1 << 19, 4


@dataclass
class Inputs:
    runs: list[Run] = field(default_factory=list)
    dumps: list[Path] = field(default_factory=list)
    logs: list[Path] = field(default_factory=list)
    named: set[Path] = field(default_factory=set)  # not merely found in a folder
    # Found around a run's traces, and so perhaps another run's.
    nearby_dumps: list[Path] = field(default_factory=list)
    nearby_logs: list[Path] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @property
    def files(self) -> list[Path]:
        traces = (file for run in self.runs for file in run.files)
        return [*traces, *self.dumps, *self.logs, *self.nearby_dumps, *self.nearby_logs]


def sort_inputs(paths: Sequence[str | os.PathLike[str]]) -> Inputs:
    inputs, (options, _) = Inputs(), read_options()
    for path in dict.fromkeys(Path(os.path.expanduser(one)) for one in paths or [options.dir]):
        try:
            _sort(path, options.spool_dir, inputs)
        except OSError as error:
            raise EvidenceError(
                f"{error.filename or path} cannot be read: {error.strerror}"
            ) from None
    if inputs.nearby_dumps or inputs.nearby_logs:
        chosen = {os.path.realpath(path) for path in (*inputs.dumps, *inputs.logs)}
        for nearby in (inputs.nearby_dumps, inputs.nearby_logs):
            nearby[:] = [path for path in nearby if os.path.realpath(path) not in chosen]
    return inputs


def _sort(path: Path, spool_dir: Path | None, inputs: Inputs) -> None:
    if path == STANDARD_INPUT or path.is_fifo():
        inputs.logs.append(path)
        inputs.named.add(path)
    elif path.is_file() and not is_trace(path):
        (inputs.dumps if _is_dump(path) else inputs.logs).append(path)
        inputs.named.add(path)
    elif runs := find_runs(path, spool_dir, is_deep=True):
        *older, newest = runs
        inputs.runs.append(newest)
        if older:
            inputs.notices.append(f"This is the newest run; {path} holds {len(older):,} older.")
        with suppress(EvidenceError):  # too many files, and the traces will do
            dumps, logs = _dumps_and_logs(_files_around(newest, older, path))
            inputs.nearby_dumps += dumps
            inputs.nearby_logs += logs
    elif path.is_dir():
        dumps, logs = _dumps_and_logs(_files_under(path))
        if not dumps and not logs:
            raise EvidenceError(f"{path} holds no ncclwatch traces, Flight Recorder dumps or logs")
        inputs.dumps += dumps
        inputs.logs += logs
    elif prefixed := sorted(file for file in path.parent.glob("*") if _follows(file, path)):
        inputs.dumps += prefixed
    else:
        raise EvidenceError(f"{path} does not exist; give the job's NCCLWATCH_DIR, or a log")


def _dumps_and_logs(files: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    dumps, logs = [], []
    for file in files:
        if re.search(r"\d", file.name) and _is_dump(file):
            dumps.append(file)
        elif LOG_NAME.search(file.name):
            logs.append(file)
    return dumps, sorted(logs)


def _files_around(run: Run, older: list[Run], top: Path) -> Iterator[Path]:
    """Outside its own folders, what was last written before a run began is another run's."""
    theirs = {str(folder) for other in older for folder in other.folders}
    for file in _files_under(top, theirs):
        with suppress(OSError):
            if file.stat().st_mtime_ns >= run.started_ns or file.parent.resolve() in run.folders:
                yield file


def _follows(file: Path, prefix: Path) -> bool:
    return file.name.startswith(prefix.name) and file.name[len(prefix.name) :].isdecimal()


def _files_under(top: Path, skipped: Container[str] = ()) -> Iterator[Path]:
    """Those that ncclwatch did not write."""
    seen = 0
    for folder, folders, names in os.walk(top):
        attempts = [name for name in folders if ATTEMPT_FOLDER.fullmatch(name)]
        older = sorted(attempts, key=lambda name: (len(name), name))[:-1]
        too_deep = len(Path(folder).relative_to(top).parts) >= DEEPEST_FOLDER
        wanted = (n for n in folders if n[0] != "." and n not in older and not too_deep)
        real = os.path.realpath(folder)
        folders[:] = sorted(n for n in wanted if os.path.join(real, n) not in skipped)
        if (seen := seen + len(names)) > MOST_FILES:
            raise EvidenceError(f"{top} holds over {MOST_FILES:,} files; name the job's own")
        names = [
            n for n in names if n[0] != "." and not n.endswith((*TRACE_SUFFIXES, LIVE_VERDICT))
        ]
        yield from filter(os.path.isfile, (Path(folder, name) for name in sorted(names)))


def _is_dump(path: Path) -> bool:
    if path.suffix in (".pt", ".pth", ".bin", ".ckpt"):  # a checkpoint is a pickle too
        return False
    try:
        with opened(path) as file:
            return looks_like_dump(file.read(HEAD_BYTES))
    except EvidenceError:
        return not path.suffix  # as torch names them; either reader will say what is wrong
