"""Read a process's Python stacks from outside."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any

ATTEMPTS = 3
YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")


class NoStacksError(Exception):
    """The message says why, with the narrowest remedy."""


def find_py_spy(configured: str | None) -> str | None:
    # An environment's scripts are often not on PATH: `venv/bin/python train.py`.
    beside_python = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable)]
    folders = [*beside_python, f"{site.getuserbase()}/bin", *os.get_exec_path()]
    return shutil.which(configured or "py-spy", path=os.pathsep.join(folders))


def dump_threads(py_spy: str | None, pid: int, deadline: float) -> list[dict[str, Any]]:
    if py_spy is None:
        raise NoStacksError("py-spy was not found: `pip install py-spy`, or set NCCLWATCH_PY_SPY.")
    # Pausing the rank would interrupt its system calls, and fails on a stopped one.
    command = [py_spy, "dump", "--nonblocking", "--json", "--pid", str(pid)]
    complaint = "it did not answer in time"
    # A running process can change under an unpaused read.
    for _ in range(ATTEMPTS):
        if (time_left := deadline - time.monotonic()) <= 0:
            break
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=time_left
            )
            if done.returncode == 0:
                return [_thread(thread) for thread in json.loads(done.stdout)]
            complaint = done.stderr.strip().partition("\n")[0]
        except subprocess.TimeoutExpired:
            break
        except (OSError, ValueError, KeyError, TypeError) as error:
            complaint = str(error)
        if "permission denied" in complaint.lower() or "not permitted" in complaint.lower():
            raise NoStacksError(f"py-spy may not read the ranks: {_permission_remedy(pid)}")
    raise NoStacksError(f"py-spy failed: {complaint.rstrip('.')}.")


def _thread(thread: dict[str, Any]) -> dict[str, Any]:
    return {
        "ident": thread["thread_id"],
        "name": thread["thread_name"] or "",
        "native_id": thread["os_thread_id"],
        "holds_gil": thread["owns_gil"],
        "stack": [(f["filename"], f["name"], f["line"]) for f in reversed(thread["frames"])],
    }


def _permission_remedy(pid: int) -> str:
    scope = int(YAMA.read_text()) if YAMA.exists() else 0
    if scope == 3:
        return "kernel.yama.ptrace_scope=3 forbids it until the next boot."
    if scope == 2:
        return "`sudo sysctl kernel.yama.ptrace_scope=1` allows it."
    if not os.access(f"/proc/{pid}/fd", os.R_OK):
        return "they are not dumpable; call prctl(PR_SET_DUMPABLE, 1) in them."
    if scope == 1 and os.getuid():
        return "only root may attach from outside; use `sudo env PATH=$PATH ncclwatch attach`."
    return "allow process_vm_readv in the container, with `--cap-add SYS_PTRACE`."
