"""Find the spool of this rank's job, and make sure that a sidecar watches it."""

from collections.abc import Iterator
from contextlib import contextmanager

from ncclwatch.capture.sidecar_launch import start_sidecar
from ncclwatch.model.options import Options
from ncclwatch.trace.procfs import pid_namespace
from ncclwatch.trace.spool import Spool, SpoolInfo, locked, spool_root


def recording_pids(options: Options) -> set[int]:
    spools = Spool.all_under(spool_root(options.spool_dir))
    return {ring.pid for spool in spools for ring in spool.rings() if ring.process_alive()}


@contextmanager
def placed(
    options: Options, hint: str, rank: int, run_id: str | None, current: Spool | None = None
) -> Iterator[Spool]:
    """Yield the spool that this rank's ring belongs in, for the caller to put it there.

    Before the ranks have agreed on a run id, the hint is all that there is to go by.
    """
    root = spool_root(options.spool_dir)
    with locked(root):
        spools = Spool.all_under(root)
        of_this_run = (spool for spool in spools if run_id and spool.get("run") == run_id)
        if current in spools and current is not None:
            candidates = iter([current])
        else:
            candidates = (spool for spool in spools if _has_room(spool, hint, rank))
        unclaimed = (spool for spool in candidates if not run_id or not spool.get("run"))
        spool = next(of_this_run, None) or next(unclaimed, None)
        if spool is None:
            output, namespace = str(options.dir), pid_namespace()
            info = SpoolInfo(hint, namespace, output, options.stall_seconds, options.py_spy)
            spool = Spool.create(root, info)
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


def _has_room(spool: Spool, hint: str, rank: int) -> bool:
    """A spool that already has this rank, or no living one, is that of an earlier launch."""
    if spool.info.hint != hint or spool.get(f"rank-{rank}") is not None:
        return False
    return any(ring.process_alive() for ring in spool.rings())
