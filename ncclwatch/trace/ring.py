"""A rank's live ring file: creating it from inside the rank, and copying it from outside."""

import mmap
import os
import time
from dataclasses import dataclass
from pathlib import Path

from ncclwatch.model.options import LAUNCH_VARIABLE
from ncclwatch.trace.header import HEADER_SIZE, Header, Pulse
from ncclwatch.trace.procfs import ProcessStat, process_stat

RING_SUFFIX = ".ring"
NOTE_AREA_SIZE = 896 * 1024


def map_new_ring(path: Path, slots: int) -> tuple[mmap.mmap, Header]:
    header = Header(slots, NOTE_AREA_SIZE, note_areas=2, started_ns=time.time_ns())
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        # A sparse mapping would kill the rank with SIGBUS once the file system fills up.
        os.posix_fallocate(descriptor, 0, header.file_size)
        memory = mmap.mmap(descriptor, header.file_size)
    except OSError:
        path.unlink()
        raise
    finally:
        os.close(descriptor)
    memory.write(header.pack())
    return memory, header


@dataclass(frozen=True)
class RingFile:
    """Named `PID-STARTTICKS-TOKEN.ring`, so that a listing tells which processes to watch."""

    path: Path

    @staticmethod
    def name_for_this_process() -> str:
        stat = process_stat(os.getpid())
        if stat is None:
            raise OSError("/proc is not mounted, and ncclwatch needs Linux")
        launch = "".join(filter(str.isalnum, os.environ.get(LAUNCH_VARIABLE, "")[:8]))
        return f"{os.getpid()}-{stat.start_ticks}-{launch}{os.urandom(3).hex()}{RING_SUFFIX}"

    @property
    def pid(self) -> int:
        return int(self.path.name.split("-")[0])

    @property
    def watcher_notes(self) -> Path:
        return self.path.with_suffix(".notes")

    def process(self) -> ProcessStat | None:
        return process_stat(self.pid, int(self.path.name.split("-")[1]))

    def process_alive(self) -> bool:
        stat = self.process()
        return stat is not None and stat.alive

    def pulse(self) -> Pulse:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            return Pulse.unpack(os.read(descriptor, HEADER_SIZE))
        finally:
            os.close(descriptor)
