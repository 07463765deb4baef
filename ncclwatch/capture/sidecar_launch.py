"""Start the sidecar out of the launcher's reach, and let it read this process."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

from ncclwatch.trace.spool import LOCK_PATIENCE_SECONDS, Spool, lock_within

PR_SET_PTRACER = 0x59616D61
# Launchers kill a rank's process group, or all its descendants. An orphan in a new session is
# neither.
ORPHAN = """
import os, sys
pid = os.fork()
if pid:
    print(pid)
else:
    os.dup2(0, 1)
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""

# With a fixed threshold, glibc hands the copies of the rings back as soon as they are freed.
FRUGAL = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}

prctl = ctypes.CDLL(None).prctl


def start_sidecar(spool: Spool) -> None:
    lock = os.open(spool.path, os.O_RDONLY)
    try:
        # The sidecar inherits the lock, and so holds it from before it starts until it is gone.
        lock_within(lock, LOCK_PATIENCE_SECONDS)
        starter = subprocess.run(
            [sys.executable, "-S", "-c", ORPHAN, "-m", "ncclwatch.sidecar", str(spool.path)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            pass_fds=[lock],
            start_new_session=True,
            cwd="/",
            env=os.environ | FRUGAL | {"PYTHONPATH": _import_path()},
            check=True,
        )
    finally:
        os.close(lock)
    spool.set("sidecar", str(int(starter.stdout)))


def allow_sampling_by(sidecar_pid: int) -> None:
    """Yama's default lets only ancestors read a process. Without Yama this fails, harmlessly."""
    prctl(PR_SET_PTRACER, ctypes.c_ulong(sidecar_pid), 0, 0, 0)


def _import_path() -> str:
    """This process's own, less the script's folder, whose files could shadow a module."""
    folders = [os.path.abspath(folder) for folder in sys.path[1:]]
    return os.pathsep.join([*folders, str(Path(__file__).parents[2])])
