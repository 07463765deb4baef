"""Count the bytes of evidence that have been read, for a progress bar."""

import io
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

Show = Callable[[int, int], None]  # takes the bytes read, and those in all; a pipe's are not known


class Meter:
    def __init__(self, files: Iterable[Path], show: Show) -> None:
        self.sizes = {file: file.stat().st_size for file in files if file.is_file()}
        self.done, self.total, self.show = 0, sum(self.sizes.values()), show

    def add(self, count: int) -> None:
        self.done += count
        self.show(self.done, self.total)


class MeteredFile(io.FileIO):
    def __init__(self, file: Path | int, on_read: Callable[[int], None]) -> None:
        super().__init__(file, closefd=not isinstance(file, int))
        self.on_read = on_read

    def readinto(self, buffer: Any, /) -> int:
        count = super().readinto(buffer) or 0
        self.on_read(count)
        return count
