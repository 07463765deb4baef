"""Wrap the functions that make and destroy groups, which never reach the dispatcher."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from types import FunctionType, ModuleType
from typing import Any

from torch.distributed import distributed_c10d

from ncclwatch.capture import joining, state
from ncclwatch.capture.guard import safely
from ncclwatch.model.calls import DESTROY, INIT

TIMED_FUNCTIONS = (INIT, "new_group", "split_group", DESTROY)
Function = Callable[..., Any]
Finish = Callable[[BaseException | None], None]
Begin = Callable[[str, dict[str, Any]], Finish | None]


@contextmanager
def intercept_setup_calls() -> Iterator[None]:
    hooks: dict[str, Begin] = dict.fromkeys(TIMED_FUNCTIONS, _begin_timed_call)
    hooks["_new_process_group_helper"] = _begin_backend_creation
    wrappers = {
        original: _wrap(original, name, begin)
        for name, begin in hooks.items()
        if (original := getattr(distributed_c10d, name, None))
    }
    _rebind(wrappers)
    yield
    _rebind({wrapper: original for original, wrapper in wrappers.items()})


def _rebind(replacements: dict[Function, Function]) -> None:
    """In every module, since `from torch.distributed import ...` often comes before `enable()`."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Not `vars()`, which would make a lazy module load.
            names = object.__getattribute__(module, "__dict__")
            for name, value in list(names.items()):
                if type(value) is FunctionType and value in replacements:
                    names[name] = replacements[value]


def _wrap(original: Function, name: str, begin: Begin) -> Function:
    parameters = list(inspect.signature(original).parameters)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        watching = state.options is not None and not state.broken
        arguments = dict(zip(parameters, args, strict=False)) | kwargs
        finish = safely(begin, name, arguments) if watching else None
        if finish is None:
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            safely(finish, error)
            raise
        safely(finish, None)
        return result

    return wrapper


def _begin_backend_creation(_: str, arguments: dict[str, Any]) -> None:
    """The first moment with a store. No rank has left set-up yet, so its host still answers."""
    if not arguments["global_ranks_in_group"] and not distributed_c10d.is_initialized():
        joining.on_store(arguments["store"], arguments["group_rank"], arguments["group_size"])


def _begin_timed_call(function: str, arguments: dict[str, Any]) -> Finish | None:
    if function == INIT and not distributed_c10d.is_initialized():
        joining.on_init(arguments)
    session, recorder = state.session, state.recorder
    if session is None or recorder is None:
        return None
    timeout = None if function == DESTROY else _timeout(arguments)
    is_local = bool(arguments.get("use_local_synchronization"))
    note_id = session.setup_log.begin(function, _members(function, arguments), timeout, is_local)
    writer = object()
    recorder.nccl.table_writers.add(writer)
    if function == DESTROY:
        recorder.before_teardown(arguments.get("group"))

    def finish(error: BaseException | None) -> None:
        recorder.nccl.table_writers.discard(writer)
        session.setup_log.end(note_id, error)
        if state.session is not None:
            state.session.match_world(timeout=timeout)

    return finish


def _members(function: str, arguments: dict[str, Any]) -> list[int]:
    if function == DESTROY:
        return list(distributed_c10d._world.pg_group_ranks.get(arguments.get("group"), ()))
    ranks = arguments.get("ranks")
    # Reading an iterator would use it up, and a bad list is torch's to complain about.
    if isinstance(ranks, (list, tuple, range)) and all(hasattr(r, "__index__") for r in ranks):
        return sorted(map(int, ranks))
    return []


def _timeout(arguments: dict[str, Any]) -> float:
    timeout = arguments.get("timeout")
    if not isinstance(timeout, timedelta):
        backend = arguments.get("backend")
        if backend is None and distributed_c10d.is_initialized():
            backend = distributed_c10d.get_backend()
        nccl_timeout = distributed_c10d.default_pg_nccl_timeout if backend == "nccl" else None
        timeout = nccl_timeout or distributed_c10d.default_pg_timeout
    return float(timeout.total_seconds())
