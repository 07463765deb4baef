"""Which rank of which job this process is. No launcher says so in full."""

import hashlib
import multiprocessing
import os
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from ncclwatch.trace.procfs import process_stat

UNKNOWN_RANK = -1
LAUNCHER_VARIABLES = (("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"))


class Identity(NamedTuple):
    rank: int
    world_size: int


class Run(NamedTuple):
    id: str
    generation: int  # counts the job's calls of init_process_group


def identity_from_launcher() -> Identity | None:
    for names in LAUNCHER_VARIABLES:
        values = [os.environ.get(name, "") for name in names]
        if all(value.isdecimal() for value in values):
            return Identity(*map(int, values))
    return None


def identity_from_init(arguments: dict[str, Any]) -> Identity:
    """A best guess, until the rendezvous has settled it."""
    query = dict(parse_qsl(urlsplit(str(arguments.get("init_method") or "")).query))
    fallback = identity_from_launcher() or Identity(UNKNOWN_RANK, 0)
    given = (str(query.get(name, arguments.get(name))) for name in Identity._fields)
    return Identity(*(int(g) if g.isdecimal() else f for g, f in zip(given, fallback, strict=True)))


def launch_hint(init_method: object = None) -> str:
    """Equal in the processes of one launch, and seldom in others. Hashed: a URL can be secret."""
    rendezvous = str(init_method or "env://").partition("?")[0]
    if rendezvous == "env://":
        port = os.environ.get("MASTER_PORT")
        rendezvous = f"{os.environ.get('MASTER_ADDR')}:{port}" if port else f"{os.getppid()}"
    hint = f"{rendezvous} {_restart_count()} {os.stat('/proc/self/ns/net').st_ino}"
    return hashlib.sha256(hint.encode(errors="replace")).hexdigest()[:16]


def agree_on_run(store: Any, rank: int, proposal: Run) -> Run | None:
    """The first rank's proposal wins. None where the store cannot be used, as with MPI."""
    # A store can outlive a world, so each restart and each later world has a key of its own.
    prefix = f"ncclwatch/{_restart_count()}"
    try:
        key = f"{prefix}/run/{store.add(f'{prefix}/joins/{rank}', 1)}"
        agreed = store.compare_set(key, "", f"{proposal.id} {proposal.generation}")
        run_id, generation = agreed.decode().split()
        # The id names a folder, and the store is open to the network.
        return Run(run_id, int(generation)) if run_id.replace("-", "").isalnum() else None
    except (RuntimeError, ValueError):
        return None


def may_be_a_helper(rank_pids: set[int]) -> bool:
    """A rank's children inherit its variables, and a spawned one runs its `enable()` again."""
    importing_main = getattr(multiprocessing.current_process(), "_inheriting", False)
    return importing_main or not rank_pids.isdisjoint(_ancestors())


def _ancestors() -> Iterator[int]:
    pid = os.getppid()
    while pid > 0 and (stat := process_stat(pid)):
        yield pid
        pid = stat.parent


def _restart_count() -> str:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
