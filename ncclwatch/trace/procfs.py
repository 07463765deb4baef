"""The kernel's view of a process. A pid and a start time together name one process for good."""

import os
from pathlib import Path
from typing import NamedTuple


class ProcessStat(NamedTuple):
    state: str
    parent: int
    threads: int
    start_ticks: int
    wait_status: int  # only meaningful in a zombie

    @property
    def alive(self) -> bool:
        return self.state not in "ZX" or self.threads > 1


def process_stat(pid: int, start_ticks: int | None = None) -> ProcessStat | None:
    """None once the process is gone, also when another one has taken its pid."""
    try:
        # The fields of proc_pid_stat(5), from the third on: the name before them may hold spaces.
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    stat = ProcessStat(fields[0].decode(), *(int(fields[n - 3]) for n in (4, 20, 22, 52)))
    return stat if start_ticks in (None, stat.start_ticks) else None


def seconds_queued(pid: int, thread: int) -> float:
    """How long the thread has waited for a core, where the kernel counts that."""
    try:
        return int(Path(f"/proc/{pid}/task/{thread}/schedstat").read_bytes().split()[1]) / 1e9
    except OSError:
        return 0.0


def pid_namespace() -> str:
    """Containers can share /dev/shm, and disks outlive a boot; pids mean nothing across either."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
