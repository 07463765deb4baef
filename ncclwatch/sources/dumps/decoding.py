"""Turn a dump's bytes into plain data. Nothing in it is ever executed."""

import io
import json
import pickle
import re
import resource
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import psutil

from ncclwatch.model.errors import EvidenceError

LARGEST_DUMP = 1 << 30
SIGNATURE = re.compile(
    rb"\x80[\x02-\x05]|(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*\"(version|entries|pg_config|pg_status"
    rb"|comm_lib_version|nccl_comm_state|nccl_version|collective_seq_id|record_id|seq_id)\""
)
RANK_IN_NAME = (r"(?i)rank[-_]?(\d+)", r"(\d+)(?:\.[A-Za-z]+)*$")
MEMORY_PER_BYTE, SPARE_MEMORY = 100, 1 << 29
# The limit is the whole process's, so a second thread would take ours for the one to restore.
CAPPING = threading.Lock()


class DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise EvidenceError(f"is refused: it names {module}.{name}, and a dump holds only data")


def looks_like_dump(head: bytes) -> bool:
    return SIGNATURE.match(head) is not None


def rank_of(path: Path) -> int:
    """A dump does not say whose it is."""
    for pattern in RANK_IN_NAME:
        if (found := re.findall(pattern, path.name)) and len(found[-1]) < 8:
            return int(found[-1])
    raise EvidenceError("has no rank in its name; end the name with the global rank")


def decode(data: bytes) -> dict[str, Any]:
    if len(data) > LARGEST_DUMP:
        raise EvidenceError(f"is over the limit of {LARGEST_DUMP >> 30} GiB for a dump")
    try:
        with CAPPING, _memory_capped(MEMORY_PER_BYTE * len(data) + SPARE_MEMORY):
            # Without `peek`, the unpickler would call `read` for every opcode.
            file = io.BufferedReader(io.BytesIO(data), 1 << 17)
            dump = DataOnly(file).load() if data[:1] == b"\x80" else json.loads(data)
    except EvidenceError:
        raise
    except Exception:  # pickle's own documentation sets no bound on these
        raise EvidenceError("is cut short or damaged; copy it again") from None
    if isinstance(dump, list):  # the earliest schema
        dump = {"entries": dump}
    if not isinstance(dump, dict) or not dump.keys() & {"entries", "pg_status", "pg_config"}:
        raise EvidenceError("is not a Flight Recorder dump")
    return dump


@contextmanager
def _memory_capped(growth: int) -> Iterator[None]:
    """One damaged byte in a pickle can ask for tens of gigabytes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    cap = psutil.Process().memory_info().vms + growth
    resource.setrlimit(resource.RLIMIT_AS, (cap if soft < 0 else min(cap, soft), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
