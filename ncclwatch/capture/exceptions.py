"""Note exceptions that have not ended the process: swallowed ones, and those on their way out."""

import logging
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from typing import Any

from ncclwatch.capture import state
from ncclwatch.capture.call_sites import RawFrame, raw_frame, thread_name
from ncclwatch.capture.guard import describe, safely
from ncclwatch.capture.journal import Journal
from ncclwatch.model.process import Origin
from ncclwatch.trace.notes import Note

KEPT_OF_EACH_ORIGIN = 4
CONTROL_FLOW = (CancelledError, GeneratorExit, StopIteration, SystemExit)


def traceback_of(error: BaseException) -> list[RawFrame]:
    return [raw_frame(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]


class ExceptionLog:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.counts: Counter[Origin] = Counter()
        self.last_handled: object = None

    def add(self, origin: Origin, error: BaseException | None, call_index: int = 0) -> None:
        if error is None or isinstance(error, CONTROL_FLOW):
            return
        self.counts[origin] += 1
        note_id = origin * KEPT_OF_EACH_ORIGIN + self.counts[origin] % KEPT_OF_EACH_ORIGIN
        note = {"origin": origin, "at": time.time(), "exception": describe(error)}
        note |= {"stack": traceback_of(error), "thread": thread_name(), "call_index": call_index}
        self.journal.keep(Note.RAISED, note_id, note)

    def note_handled(self, call_index: int = 0) -> None:
        """A call from an `except` or `finally` block may be a rank's last act after an error."""
        error = sys.exc_info()[1]
        # Not the exception itself, which holds its frames and their tensors.
        identity = error is not None and (id(error), type(error))
        if identity != self.last_handled:
            self.last_handled = identity
            self.add(Origin.HANDLED, error, call_index)


def _swallowed(origin: Origin, error: BaseException | None) -> None:
    if state.recorder is not None:
        safely(state.recorder.exceptions.add, origin, error)


def _see_callback_error(record: logging.LogRecord) -> bool:
    _swallowed(Origin.CALLBACK, record.exc_info[1] if record.exc_info else None)
    return True


@contextmanager
def intercept_swallowed_errors() -> Iterator[None]:
    original_hook, original_set = threading.excepthook, Future.set_exception

    def excepthook(arguments: Any) -> object:
        _swallowed(Origin.THREAD, arguments.exc_value)
        return original_hook(arguments)

    def set_exception(self: Any, exception: BaseException | None) -> None:
        _swallowed(Origin.TASK, exception)
        original_set(self, exception)

    hooks = [
        (threading, "excepthook", original_hook, excepthook),
        (Future, "set_exception", original_set, set_exception),
    ]
    for owner, name, _, hook in hooks:
        setattr(owner, name, hook)
    logger = logging.getLogger("concurrent.futures")
    logger.addFilter(_see_callback_error)
    yield
    logger.removeFilter(_see_callback_error)
    for owner, name, original, hook in hooks:
        if getattr(owner, name) is hook:
            setattr(owner, name, original)
