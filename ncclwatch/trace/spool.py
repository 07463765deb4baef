"""A spool is the node-local folder where the ranks of one job keep their live rings.

It is private to its user. Its sidecar holds a lock on it, and removes it once all is saved.
"""

import fcntl
import json
import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from ncclwatch.model.run_name import new_run_name
from ncclwatch.trace.procfs import pid_namespace
from ncclwatch.trace.ring import RING_SUFFIX, RingFile

SHARED_MEMORY, LOCAL_DISK = Path("/dev/shm"), Path("/tmp")
ROOMY_SHARED_MEMORY = 1 << 29
LOCK_PATIENCE_SECONDS, FINAL_SAVE_PATIENCE = 5.0, 3.0
# Set by whoever wants the ranks sampled, and dropped by the sidecar once it has done so.
SAMPLE_REQUEST = "sample-request"
STORE_ADDRESS = "store"


def spool_roots(base: Path | None) -> list[Path]:
    """This user's folders of spools, the one for new spools first. They may not exist yet."""
    bases = [base] if base else [SHARED_MEMORY, LOCAL_DISK]
    if base is None:
        # A small or full /dev/shm, such as Docker's 64 MB, is left to NCCL and the data loaders.
        size = os.statvfs(SHARED_MEMORY) if os.access(SHARED_MEMORY, os.W_OK) else None
        if size is None or size.f_bavail * size.f_frsize < ROOMY_SHARED_MEMORY:
            bases.reverse()
    return [one / f"ncclwatch-{os.getuid()}" for one in bases]


def is_private(root: Path) -> bool:
    status = root.lstat()
    mine = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
    return mine and not status.st_mode & 0o077


@contextmanager
def locked(root: Path, patience: float = LOCK_PATIENCE_SECONDS) -> Iterator[None]:
    """Held while spools are made, joined or removed. A stopped holder cannot hang the others."""
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not is_private(root):
        raise PermissionError(f"{root} is not a private folder of this user")
    descriptor = os.open(root, os.O_RDONLY)
    try:
        lock_within(descriptor, patience)
        yield
    finally:
        # Closing would not release a lock that a fork has copied meanwhile.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def try_lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def lock_within(descriptor: int, patience: float) -> None:
    deadline = time.monotonic() + patience
    while not try_lock(descriptor) and time.monotonic() < deadline:
        time.sleep(0.005)


def replace_file(path: Path, data: bytes) -> None:
    """Readers see the old content or the new, never a part."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@dataclass(frozen=True)
class SpoolInfo:
    hint: str  # the same for ranks that seem to come from one launch
    namespace: str
    output: str
    stall_seconds: float
    py_spy: str | None
    abort: bool
    command: str | None  # receives each verdict
    working_folder: str  # the job's, for that command


@dataclass(frozen=True)
class Spool:
    path: Path

    @classmethod
    def create(cls, root: Path, info: SpoolInfo) -> "Spool":
        spool = cls(root / new_run_name())
        spool.path.mkdir()
        spool.set("info", json.dumps(asdict(info)))
        return spool

    @classmethod
    def on_this_node(cls, base: Path | None) -> list["Spool"]:
        return [spool for root in spool_roots(base) for spool in cls.all_under(root)]

    @classmethod
    def all_under(cls, root: Path) -> list["Spool"]:
        """The spools whose pids mean something here, newest first."""
        if not root.is_dir() or not is_private(root):
            return []
        namespace, found = pid_namespace(), []
        for path in root.iterdir():
            with suppress(OSError, TypeError, ValueError):  # made or removed as we look
                if cls(path).info.namespace == namespace:
                    found.append(((path / "info").stat().st_mtime_ns, path))
        return [cls(path) for _, path in sorted(found, reverse=True)]

    def get(self, name: str) -> str | None:
        try:
            return (self.path / name).read_text()
        except FileNotFoundError:
            return None

    def take(self, name: str) -> str | None:
        """Of all who try, one gets the value."""
        with suppress(FileNotFoundError):
            mine = (self.path / name).rename(self.path / f"{name}-for-{os.getpid()}")
            return mine.read_text()
        return None

    def set(self, name: str, value: str) -> None:
        replace_file(self.path / name, value.encode())

    def drop(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    @property
    def info(self) -> SpoolInfo:
        return SpoolInfo(**json.loads((self.path / "info").read_text()))

    @property
    def run_folder(self) -> Path:
        """Named after the run id, unless it had to be saved before the ranks agreed on one."""
        return Path(self.info.output) / (self.get("saved-as") or self.get("run") or self.path.name)

    def ring_names(self) -> list[str]:
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            return []
        return sorted(name for name in names if name[0].isdigit() and name.endswith(RING_SUFFIX))

    def rings(self) -> list[RingFile]:
        return [RingFile(self.path / name) for name in self.ring_names()]

    def remove(self) -> None:
        (self.path / "info").unlink(missing_ok=True)  # first, so that nobody finds a part of it
        shutil.rmtree(self.path, ignore_errors=True)

    def is_watched(self) -> bool:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            return not try_lock(descriptor, fcntl.LOCK_SH)
        finally:
            os.close(descriptor)

    def let_sidecar_finish(self) -> None:
        """Right after a job ends, its sidecar is about to add how each rank died, and save."""
        deadline = time.monotonic() + FINAL_SAVE_PATIENCE
        while time.monotonic() < deadline and self.is_watched():
            if any(ring.process_alive() for ring in self.rings()):
                return
            time.sleep(0.01)
