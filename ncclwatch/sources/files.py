"""Open a dump or a log, which may be packed or a pipe."""

import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from ncclwatch.model.errors import EvidenceError
from ncclwatch.sources.meter import MeteredFile

STANDARD_INPUT = Path("-")
GZIP = b"\x1f\x8b"


@contextmanager
def opened(path: Path, on_read: Callable[[int], None] = lambda _: None) -> Iterator[IO[bytes]]:
    """Whatever is wrong with the file is raised as an `EvidenceError`, to follow its name."""
    try:
        raw = MeteredFile(sys.stdin.fileno() if path == STANDARD_INPUT else path, on_read)
        with io.BufferedReader(raw) as file:
            is_packed = file.peek(len(GZIP)).startswith(GZIP)
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_packed else file
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise EvidenceError("is a gzip file that is cut short or damaged") from None
    except OSError as error:
        raise EvidenceError(f"cannot be read: {error.strerror}") from None


def as_text(file: IO[bytes]) -> IO[str]:
    """Lines end at \\n alone, so that their numbers are those of `grep -n`."""
    return io.TextIOWrapper(file, "utf-8-sig", errors="replace", newline="\n")
