"""Note how the script ended. How the process ended is for the sidecar to see."""

import atexit
import functools
import inspect
import multiprocessing.util
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from ncclwatch.capture import state
from ncclwatch.capture.exceptions import traceback_of
from ncclwatch.capture.guard import describe, safely
from ncclwatch.capture.shortcuts import close_shortcuts
from ncclwatch.capture.waits import callbacks, let_callbacks_finish
from ncclwatch.trace.notes import Note

GLOO_DEFAULT_TIMEOUT = 1800.0
# The functions that format a worker's exception as their last act.
WORKER_ENDS = {("multiprocessing.process", "_bootstrap"), ("torch.multiprocessing.spawn", "_wrap")}


def watch_script_end() -> None:
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    if multiprocessing.parent_process() is not None:
        # A forked worker may never run `atexit`, and no worker shows it the exception.
        multiprocessing.util.Finalize(None, safely, (_note_worker_end,), exitpriority=100)
        for name in ("format_exc", "print_exc"):
            setattr(traceback, name, _noting_the_end(inspect.unwrap(getattr(traceback, name))))


def _noting_the_end(function: Callable[..., Any]) -> Callable[..., Any]:
    """From Python 3.12.4, a worker's exception is dropped before any exit handler runs."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        if (caller.f_globals.get("__name__"), caller.f_code.co_name) in WORKER_ENDS:
            safely(_note_end, sys.exc_info()[1])
        return function(*args, **kwargs)

    return wrapper


def notice_shutdown() -> None:
    """Python joins threads and runs later exit handlers before ours, and either can hang."""
    if getattr(threading, "_SHUTTING_DOWN", False):
        _note_end(getattr(sys, "last_value", None))


def _at_exit() -> None:
    safely(_note_end, getattr(sys, "last_value", None))
    if state.session is not None:
        safely(state.session.stop_monitor)
    safely(close_shortcuts)
    let_callbacks_finish(GLOO_DEFAULT_TIMEOUT)


def _note_worker_end() -> None:
    error = sys.exc_info()[1]
    _note_end(None if isinstance(error, SystemExit) else error)


def _note_end(error: BaseException | None) -> None:
    session = state.session
    if session is None or (Note.SCRIPT_END, 0) in session.journal.kept:
        return
    note: dict[str, object] = {"at": time.time()}
    if error is not None:
        note |= {"stack": traceback_of(error), "exception": describe(error)}
    session.journal.keep(Note.SCRIPT_END, 0, note)
    session.journal.active_ns = time.time_ns()


# The threads that would run them do not survive a fork.
os.register_at_fork(after_in_child=callbacks.clear)
