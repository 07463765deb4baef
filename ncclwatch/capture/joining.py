"""The moments at which a process turns out to be a rank, and of which run."""

import threading
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from ncclwatch.capture import state
from ncclwatch.capture.identity import (
    Identity,
    Run,
    agree_on_run,
    identity_from_init,
    identity_from_launcher,
    launch_hint,
    may_be_a_helper,
)
from ncclwatch.model.run_name import new_run_name

LATE_AGREEMENT_PATIENCE = 3.0


def on_enable() -> None:
    if state.inherited_world or state.options is None:
        return
    if dist.is_initialized():
        _join_late()
        return
    # Start now if possible, so that a rank which never reaches init_process_group is sampled.
    identity = identity_from_launcher()
    if identity and identity.world_size > 1:
        from ncclwatch.capture.placement import recording_pids

        if not may_be_a_helper(recording_pids(state.options)):
            _record_as(identity, launch_hint())


def on_init(arguments: dict[str, Any]) -> None:
    from ncclwatch.capture.nccl_status import turn_on_flight_recorder

    turn_on_flight_recorder()
    state.inherited_world = False
    if state.recorder is None:
        _record_as(identity_from_init(arguments), launch_hint(arguments.get("init_method")))


def on_store(store: Any, rank: int, world_size: int) -> None:
    state.inherited_world = False
    if rank < 0:  # MPI settles it later
        return
    identity, previous = Identity(rank, world_size), _run_so_far(Identity(rank, world_size))
    proposal = Run(previous.id, previous.generation + 1) if previous else Run(new_run_name(), 0)
    agreed = agree_on_run(store, rank, proposal) if world_size > 1 else proposal
    _record_as(identity, launch_hint(), agreed or (proposal if previous else None))
    _note_store(store)


def _join_late() -> None:
    identity = Identity(dist.get_rank(), dist.get_world_size())
    answers = [_run_so_far(identity)]
    if answers == [None]:
        # Without the group's own prefix, it is the store that `on_store` gets.
        store = distributed_c10d._get_default_store().underlying_store
        proposal = Run(new_run_name(), 0)
        # On a thread, because the store's host may be the very rank that hangs.
        asker = threading.Thread(
            target=lambda: answers.append(agree_on_run(store, identity.rank, proposal)), daemon=True
        )
        asker.start()
        asker.join(LATE_AGREEMENT_PATIENCE)
    _record_as(identity, launch_hint(distributed_c10d._default_pg_init_method), answers[-1])
    if state.session is not None:
        state.session.match_world(late=True)
    _note_store(distributed_c10d._get_default_store())


def _note_store(store: Any) -> None:
    """The sidecar may need it to reach the other nodes."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if state.session is not None and isinstance(store, dist.TCPStore):
        state.session.note_store(store.host, store.port)


def _run_so_far(identity: Identity) -> Run | None:
    session = state.session
    same = session and session.identity == identity and session.options == state.options
    return session.run if session and same else None


def _record_as(identity: Identity, hint: str, run: Run | None = None) -> None:
    """Go on in the same ring, unless this process has become part of another job."""
    # Here, since a process that never becomes a rank should load none of it.
    from ncclwatch.capture.session import Session

    options, session = state.options, state.session
    if options is None:
        return
    if session is not None:
        new_run = session.run and run and session.run.id != run.id
        if new_run or session.options != options:
            session.pause("joining another run")
            session = None
    if session is None:
        state.session = session = Session(options, identity, hint, run)
    session.record(identity, run)
