"""Sample a running job's ranks, and save what was seen as traces with no calls."""

import hashlib
import re
import socket
import time
from pathlib import Path

from ncclwatch.model.errors import EvidenceError
from ncclwatch.model.job import NS
from ncclwatch.model.thresholds import DEFAULT_STALL_SECONDS
from ncclwatch.probes.ranks import RankProcess
from ncclwatch.sidecar.sampler import sample_processes
from ncclwatch.sources.runs import ATTACH_PREFIX
from ncclwatch.trace.header import Pulse
from ncclwatch.trace.notes import Note, encode
from ncclwatch.trace.snapshot import SNAPSHOT_SUFFIX, Snapshot
from ncclwatch.trace.spool import replace_file

ROUNDS, SECONDS_BETWEEN_ROUNDS, PATIENCE_SECONDS = 4, 0.25, 10.0


def attach(job: str, ranks: list[RankProcess], py_spy: str | None, output: Path) -> Path:
    """Return the run folder, which is the same for every node of the job, and for a relaunch."""
    started_ns, rounds = time.time_ns(), []
    for _ in range(ROUNDS):
        rounds.append(sample_processes([[rank.pid for rank in ranks]], py_spy, PATIENCE_SECONDS))
        time.sleep(SECONDS_BETWEEN_ROUNDS)
    samples = [sample for taken in rounds for sample in taken.values()]
    if not any(sample["threads"] for sample in samples):
        raise EvidenceError(
            samples[0].get("problem", "the ranks have no Python stacks")
            if samples
            else "the ranks have ended"
        )

    run, host = ATTACH_PREFIX + hashlib.sha256(job.encode()).hexdigest()[:8], socket.gethostname()
    folder = output / run
    folder.mkdir(parents=True, exist_ok=True)
    for rank in ranks:
        own = [taken[rank.pid] for taken in rounds if rank.pid in taken]
        process = {"rank": rank.rank, "world_size": rank.world_size, "run": run, "host": host}
        process |= {"pid": rank.pid, "script": None, "stall_seconds": DEFAULT_STALL_SECONDS}
        notes = {(Note.SAMPLE, number): sample for number, sample in enumerate(own)}
        notes[Note.PROCESS, 0] = process | {
            "attached": True,
            "guessed": rank.is_guessed,
            "launched_ns": int(rank.started_at * NS),
        }
        notes[Note.OBSERVATION, 0] = {"at": time.time(), "state": own[-1]["state"] if own else None}
        pulse = Pulse(heartbeat_ns=int(time.time() * NS))
        snapshot = Snapshot(started_ns, pulse, b"", {key: encode(n) for key, n in notes.items()})
        name = re.sub(r"[^\w.-]", "_", f"rank{rank.rank}-{host}-{rank.pid}-{started_ns // 10**9}")
        replace_file(folder / f"{name}{SNAPSHOT_SUFFIX}", snapshot.pack())
    return folder
