"""Learn when work has finished from those who wait for it, without keeping the work alive."""

import ctypes
import time
import weakref
from contextlib import suppress
from typing import Any

from torch._C._distributed_c10d import Work

from ncclwatch.capture.guard import safely
from ncclwatch.capture.journal import NO_BACKWARD, Journal, LiveCall
from ncclwatch.model.ops import LONGEST_OVERLAP, Awaited, State

# Unwrapped, because this module is loaded before any hook is in place.
get_future = Work.get_future
WORD = ctypes.sizeof(ctypes.c_size_t)
FIRST_FIELDS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_size_t))  # by id, in words
FINISHED = State.FINISHED  # looking it up costs as much as a function call
# The callbacks that a backend's thread still holds.
callbacks: "weakref.WeakSet[Any]" = weakref.WeakSet()


def address_of(work: Any) -> int:
    """The identity of the C++ object, which is the first field of its pybind11 wrapper.

    The wrapper that the dispatcher shows us is not the one that the caller later waits on, unless
    we hold it, and with it the call's tensors.
    """
    return FIRST_FIELDS[id(work) // WORD]  # type: ignore[no-any-return]


def let_callbacks_finish(patience: float) -> None:
    """A callback aborts the process if it runs while Python shuts down.

    Gloo's destructor would wait for the same work a moment later.
    """
    deadline = time.monotonic() + patience
    while callbacks and time.monotonic() < deadline:
        time.sleep(0.002)


class Waits:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.calls: dict[int, LiveCall] = {}  # by the address of their work

    def expect(self, call: LiveCall, work: Any, previous: LiveCall | None) -> None:
        if len(self.calls) > 2 * len(self.journal.slots.owners):
            known = list(self.calls.items())
            self.calls = dict(known[len(known) // 2 :])
        self.calls[address_of(work)] = call
        call.awaited = Awaited.LATER if call.site.from_cpp else Awaited.NOT_YET
        same_pass = previous is not None and previous.backward == call.backward != NO_BACKWARD
        if same_pass and previous is not None and previous.awaited == Awaited.LATER:
            previous.awaited = Awaited.WITH_NEXT
            self.journal.slots.update(previous)
        # Only for torch's own C++, which frees the GIL while it waits. A callback needs the GIL,
        # so it would deadlock an extension that does not.
        if call.site.from_cpp and call.channel.on_host:
            with suppress(RuntimeError):  # some of Gloo's calls have no future
                self._follow(call, get_future(work))

    def begin(self, work: Any, has_limit: bool) -> LiveCall | None:
        call = self.calls.get(address_of(work))
        if call is None or call.finished_ns:
            return None
        if call.is_sync and not has_limit:
            return call
        call.blocked_ns = time.time_ns()
        if has_limit and call.channel.on_host:
            call.awaited = Awaited.FOR_A_WHILE
        elif call.awaited != Awaited.AT_ONCE:
            overlap = self.journal.latest_index - call.index
            call.awaited = Awaited.LATER if overlap else Awaited.AT_ONCE
            call.overlap = call.overlap or (overlap if 0 < overlap <= LONGEST_OVERLAP else 0)
        if call.channel.on_host:
            call.state = State.PENDING
        if not self.journal.slots.update(call):
            self.journal.add(call)
        return call

    def returned(self, call: LiveCall) -> None:
        if call.channel.on_host:
            self.journal.close(call, FINISHED)
        else:
            self._unblock(call)  # a device's wait only orders its streams

    def raised(self, call: LiveCall, work: Any, error: BaseException, had_limit: bool) -> None:
        # A collective outlives the caller's own time limit, or its signal handler's exception.
        gave_up = had_limit and call.lane is call.channel.collectives and call.channel.on_host
        if (gave_up and not work.is_completed()) or not isinstance(error, RuntimeError):
            if call.channel.on_host and not call.followed and not call.finished_ns:
                call.state = State.UNKNOWN
            self._unblock(call)
        else:
            self.journal.close(call, State.FAILED, error)

    def future_taken(self, work: Any, future: Any) -> None:
        """The caller will wait on the future instead, as DDP's communication hooks do."""
        call = self.calls.get(address_of(work))
        if call and not call.followed and not call.finished_ns:
            call.awaited = call.awaited or Awaited.LATER
            if call.channel.on_host:
                self._follow(call, future)
            self.journal.slots.update(call)

    def _unblock(self, call: LiveCall) -> None:
        call.blocked_ns, call.is_sync = 0, False
        self.journal.slots.update(call)

    def _follow(self, call: LiveCall, future: Any) -> None:
        def on_done(done: Any) -> None:
            try:
                done.value()
            except Exception as error:
                safely(self.journal.close, call, State.FAILED, error)
            else:
                safely(self.journal.close, call, State.FINISHED)

        call.followed, call.state = True, State.PENDING
        callbacks.add(on_done)
        future.add_done_callback(on_done)
