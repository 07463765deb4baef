"""See when a Python caller waits for a `Work`, and how the wait ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._C._distributed_c10d import Work

from ncclwatch.capture import state
from ncclwatch.capture.dynamo import hidden_from_dynamo
from ncclwatch.capture.guard import safely, stop_recording


@contextmanager
def intercept_waits() -> Iterator[None]:
    originals = {name: vars(Work)[name] for name in ("wait", "get_future")}
    original_wait, original_get_future = Work.wait, Work.get_future

    # pybind11 tells these from a subclass's overrides by their names and by `self`. Under other
    # names, waiting for a `Work` subclass written in Python would recurse for ever.
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        recorder, call = state.recorder, None
        try:
            call = recorder.waits.begin(self, bool(args or kwargs)) if recorder else None
        except Exception as error:
            stop_recording(error)
        if recorder is None or call is None:
            return original_wait(self, *args, **kwargs)
        try:
            result = original_wait(self, *args, **kwargs)
        except BaseException as error:
            safely(recorder.waits.raised, call, self, error, bool(args or kwargs))
            raise
        try:
            recorder.waits.returned(call)
        except Exception as error:
            stop_recording(error)
        return result

    def get_future(self: Any) -> Any:
        future = original_get_future(self)
        if recorder := state.recorder:
            safely(recorder.waits.future_taken, self, future)
        return future

    for hook in (wait, get_future):
        hook.__doc__ = getattr(Work, hook.__name__).__doc__
        setattr(Work, hook.__name__, hidden_from_dynamo(hook))
    yield
    for name, original in originals.items():
        setattr(Work, name, original)
