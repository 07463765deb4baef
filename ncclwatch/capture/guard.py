"""No error of ours reaches the user's code."""

import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any, TypeVar

from ncclwatch.capture import state
from ncclwatch.capture.warning import warn

T = TypeVar("T")


def safely(function: Callable[..., T], *args: Any) -> T | None:
    try:
        return function(*args)
    except Exception as error:
        stop_recording(error)
        return None


def stop_recording(error: Exception) -> None:
    """After an error of ours, since a trace with gaps would blame the innocent."""
    if raised_by_signal_handler(error):
        raise error
    if not state.broken:
        state.broken, state.recorder = True, None
        warn("recording has stopped, and the job runs on", f": {_cause(error)}")
        if state.session is not None:
            with suppress(Exception):
                state.session.pause(f"an error in ncclwatch ({describe(error)})")


def _cause(error: Exception) -> str:
    cause, torch = describe(error), sys.modules.get("torch")
    if torch and isinstance(error, (AttributeError, ImportError)):
        return f"torch {torch.__version__} lacks an interface that it needs ({cause})"
    return cause


def describe(error: BaseException) -> str:
    """The type and the start of the message."""
    message = ""
    with suppress(Exception):
        message = str(error).strip()[:2000]
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def raised_by_signal_handler(error: BaseException) -> bool:
    """A handler can interrupt our code, and what it raises is meant for the user's.

    It is the one kind of function that gets its caller's frame as its last argument.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, callee in pairwise(frames):
        if callee.f_globals.get("__name__", "").startswith("ncclwatch."):
            continue
        for value in callee.f_locals.values():
            if value is caller or (type(value) is tuple and value and value[-1] is caller):
                return True
    return False
