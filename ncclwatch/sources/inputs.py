"""Sort the paths that a user gives into runs of traces, dumps and logs, by their content."""

import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, cast

from ncclwatch.model.errors import DamagedTraceError, EvidenceError
from ncclwatch.sources.dumps.decoding import looks_like_dump
from ncclwatch.sources.meter import MeteredFile
from ncclwatch.sources.runs import Run, find_runs, is_trace

STANDARD_INPUT = Path("-")
GZIP, HEAD_BYTES = b"\x1f\x8b", 512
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
    notices: list[str] = field(default_factory=list)


def sort_inputs(paths: Sequence[str | os.PathLike[str]], spool_dir: Path | None) -> Inputs:
    inputs = Inputs()
    for path in dict.fromkeys(Path(os.path.expanduser(given)) for given in paths):
        try:
            _sort(path, spool_dir, inputs)
        except OSError as error:
            raise EvidenceError(
                f"{error.filename or path} cannot be read: {error.strerror}"
            ) from None
    return inputs


def _sort(path: Path, spool_dir: Path | None, inputs: Inputs) -> None:
    if path == STANDARD_INPUT or path.is_fifo():
        inputs.logs.append(path)
    elif path.is_file() and not is_trace(path):
        (inputs.dumps if _is_dump(path) else inputs.logs).append(path)
    elif runs := find_runs(path, spool_dir, is_deep=not _has_own_evidence(path)):
        inputs.runs.append(runs[-1])
        if runs[:-1]:
            inputs.notices.append(f"This is the newest run; {path} holds {len(runs) - 1:,} older.")
    elif path.is_dir():
        files = list(_files_under(path))
        dumps = list(filter(_is_rank_dump, files))
        logs = [file for file in sorted(set(files) - set(dumps)) if LOG_NAME.search(file.name)]
        if not dumps and not logs:
            raise EvidenceError(f"{path} holds no ncclwatch traces, Flight Recorder dumps or logs")
        inputs.dumps += dumps
        inputs.logs += logs
    elif prefixed := sorted(file for file in path.parent.glob("*") if _follows(file, path)):
        inputs.dumps += prefixed
    else:
        raise EvidenceError(f"{path} does not exist; give the job's NCCLWATCH_DIR, or a log")


def _has_own_evidence(path: Path) -> bool:
    """Then traces far below it are more likely another job's."""
    files = (file for file in path.iterdir() if file.is_file()) if path.is_dir() else ()
    return any(LOG_NAME.search(f.name) or is_trace(f) or _is_rank_dump(f) for f in files)


def _is_rank_dump(file: Path) -> bool:
    return re.search(r"\d", file.name) is not None and _is_dump(file)


def _follows(file: Path, prefix: Path) -> bool:
    return file.name.startswith(prefix.name) and file.name[len(prefix.name) :].isdecimal()


def _files_under(top: Path) -> Iterator[Path]:
    seen = 0
    for folder, folders, names in os.walk(top):
        attempts = [name for name in folders if ATTEMPT_FOLDER.fullmatch(name)]
        older = sorted(attempts, key=lambda name: (len(name), name))[:-1]
        too_deep = len(Path(folder).relative_to(top).parts) >= DEEPEST_FOLDER
        folders[:] = sorted(n for n in folders if n[0] != "." and n not in older and not too_deep)
        if (seen := seen + len(names)) > MOST_FILES:
            raise EvidenceError(f"{top} holds over {MOST_FILES:,} files; name the job's own")
        files = (Path(folder, name) for name in sorted(names) if name[0] != ".")
        yield from (file for file in files if file.is_file())


def _is_dump(path: Path) -> bool:
    if path.suffix in (".pt", ".pth", ".bin", ".ckpt"):  # a checkpoint is a pickle too
        return False
    try:
        with opened(path) as file:
            return looks_like_dump(file.read(HEAD_BYTES))
    except DamagedTraceError:
        return False


@contextmanager
def opened(path: Path, on_read: Callable[[int], None] = lambda _: None) -> Iterator[IO[bytes]]:
    raw = MeteredFile(sys.stdin.fileno() if path == STANDARD_INPUT else path, on_read)
    with io.BufferedReader(raw) as file:
        try:
            is_packed = file.peek(len(GZIP)).startswith(GZIP)
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_packed else file
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise DamagedTraceError("is a gzip file that is cut short or damaged") from None


def as_text(file: IO[bytes]) -> IO[str]:
    """Lines end at \\n alone, so that their numbers are those of `grep -n`."""
    return io.TextIOWrapper(file, "utf-8-sig", errors="replace", newline="\n")
