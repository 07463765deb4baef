"""Find the spool of this rank's job, and make sure that a sidecar watches it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ncclwatch.capture.sidecar_launch import start_sidecar
from ncclwatch.model.options import Options
from ncclwatch.trace.procfs import pid_namespace
from ncclwatch.trace.spool import Spool, SpoolInfo, locked, spool_roots


def recording_pids(options: Options) -> set[int]:
    spools = Spool.on_this_node(options.spool_dir)
    return {ring.pid for spool in spools for ring in spool.rings() if ring.process_alive()}


@contextmanager
def placed(
    options: Options, hint: str, rank: int, run_id: str | None, current: Spool | None = None
) -> Iterator[Spool]:
    """Yield the spool that this rank's ring belongs in, for the caller to put it there.

    Before the ranks have agreed on a run id, the hint is all that there is to go by.
    """
    root = current.path.parent if current else spool_roots(options.spool_dir)[0]
    with locked(root):
        spools = Spool.all_under(root)
        of_this_run = (spool for spool in spools if run_id and spool.get("run") == run_id)
        if current in spools and current is not None:
            candidates = iter([current])
        else:
            candidates = (spool for spool in spools if _has_room(spool, _info(options, hint), rank))
        unclaimed = (spool for spool in candidates if not run_id or not spool.get("run"))
        spool = next(of_this_run, None) or next(unclaimed, None)
        if spool is None:
            spool = Spool.create(root, _info(options, hint))
        if run_id:
            spool.set("run", run_id)
        if rank >= 0:
            spool.set(f"rank-{rank}", "")
        try:
            yield spool
        except OSError:
            if not spool.rings() and not spool.is_watched():
                spool.remove()
            raise
        if not spool.is_watched():
            start_sidecar(spool)


def _info(options: Options, hint: str) -> SpoolInfo:
    command = options.on_verdict if isinstance(options.on_verdict, str) else None
    return SpoolInfo(
        hint=hint,
        namespace=pid_namespace(),
        output=str(options.dir),
        stall_seconds=options.stall_seconds,
        py_spy=options.py_spy,
        abort=options.on_hang == "abort",
        command=command,
        working_folder=os.getcwd() if command else "/",
    )


def _has_room(spool: Spool, info: SpoolInfo, rank: int) -> bool:
    """A spool that already has this rank, or whose job is over, is that of an earlier launch."""
    is_alike = replace(spool.info, working_folder=info.working_folder) == info
    if not is_alike or spool.get(f"rank-{rank}") is not None:
        return False
    still_starting = spool.is_watched() and not spool.get("run")
    return still_starting or any(ring.process_alive() for ring in spool.rings())
