"""Choose among what `attach` has saved. Every node and every relaunch of a job share a folder."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ncclwatch.model.job import NS
from ncclwatch.trace.decoder import expecting_valid_notes
from ncclwatch.trace.notes import Note, encode
from ncclwatch.trace.snapshot import Snapshot

# Long enough to attach on each node by hand. An older stack may be of a stall that has passed.
SAME_LOOK_SECONDS = 600
GUESSED = "The rank numbers are guessed from the order of the {}; go by the hosts and pids."


class Saved(NamedTuple):
    path: Path
    snapshot: Snapshot
    process: dict[str, Any]


def latest_look(
    snapshots: Iterable[tuple[Path, Snapshot]], notices: list[str]
) -> list[tuple[Path, Snapshot]]:
    with expecting_valid_notes():
        saved = [Saved(path, one, one.note(Note.PROCESS)) for path, one in snapshots]
        launched_ns = max((one.process.get("launched_ns", 0) for one in saved), default=0)
        newest_ns = max((one.snapshot.started_ns for one in saved), default=0)
        since_ns = max(launched_ns, newest_ns - int(SAME_LOOK_SECONDS * NS))
        kept = [one for one in saved if one.snapshot.started_ns >= min(since_ns, newest_ns)]
        if old := sorted(_hosts(saved) - _hosts(kept)):
            more = f" and {len(old) - 1:,} more" * (len(old) > 1)
            notices.append(f"Old samples from {old[0]}{more} are left out; attach there again.")
        if kept and all(one.process.get("guessed") for one in kept):
            kept = _numbered_across_nodes(kept, notices)
    return [(one.path, one.snapshot) for one in kept]


def _hosts(saved: list[Saved]) -> set[str]:
    return {one.process["host"] for one in saved}


def _numbered_across_nodes(saved: list[Saved], notices: list[str]) -> list[Saved]:
    """Nodes that do not know their place each count from 0. Schedulers go by their names."""
    by_host: dict[str, dict[int, Saved]] = defaultdict(dict)
    for one in sorted(saved, key=lambda one: one.snapshot.started_ns):
        by_host[one.process["host"]][one.process["rank"]] = one
    clash = sum(0 in ranks for ranks in by_host.values()) > 1
    notices.append(GUESSED.format("hosts' names and the processes" if clash else "processes"))
    if not clash:
        return saved
    hosts = sorted(by_host, key=lambda host: re.sub(r"\d+", lambda n: n[0].zfill(9), host))
    in_order = [by_host[host][rank] for host in hosts for rank in sorted(by_host[host])]
    return [_as_rank(one, rank, len(in_order)) for rank, one in enumerate(in_order)]


def _as_rank(one: Saved, rank: int, world_size: int) -> Saved:
    process = encode(one.process | {"rank": rank, "world_size": world_size})
    notes = one.snapshot.notes | {(Note.PROCESS, 0): process}
    return one._replace(snapshot=replace(one.snapshot, notes=notes))
