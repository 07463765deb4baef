"""Learn which queued NCCL calls have finished, from the watchdog's own counters.

Reading Flight Recorder's `pg_status` takes no lock and makes no CUDA call.
"""

from __future__ import annotations

import json
import os
import time
from collections import deque
from typing import TYPE_CHECKING, Any

from torch._C import _distributed_c10d as c10d

from ncclwatch.capture.journal import Journal, LiveCall
from ncclwatch.capture.warning import warn
from ncclwatch.model.ops import State

if TYPE_CHECKING:
    from ncclwatch.capture.channels import Channel

BUFFER_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
# How long a launched call may go unmentioned, as it does until its coalescing block closes.
ENQUEUE_PATIENCE_NS = 1_000_000_000


def turn_on_flight_recorder() -> None:
    """`pg_status` is empty while the buffer size is 0, which some releases default to."""
    if hasattr(c10d, "ProcessGroupNCCL") and not any(map(os.environ.get, BUFFER_SIZE_VARIABLES)):
        # Releases that have a Gloo recorder (2.8) read the first name and warn about the second.
        os.environ[BUFFER_SIZE_VARIABLES[0 if hasattr(c10d, "_dump_fr_trace") else 1]] = "2000"


def nccl_status_key(backend: Any) -> str | None:
    """The backend's key in `pg_status`; None unless it is the classic NCCL backend."""
    # From torch 2.15 the classic name may be an alias of the new backend. That one has a single
    # counter, and files its status under a key that Python cannot read.
    is_new = isinstance(backend, getattr(c10d, "ProcessGroupNCCL2", ()))
    if isinstance(backend, getattr(c10d, "ProcessGroupNCCL", ())) and not is_new:
        return str(getattr(backend, "uid", ""))
    return None


class NcclStatus:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.dump = getattr(c10d, "_dump_nccl_trace_json", None)  # torch 2.5
        self.queues: dict[Channel, deque[LiveCall]] = {}
        self.read_ns, self.has_warned = 0, False
        # A group's first call and group set-up insert into the tables that the dump reads unlocked.
        self.table_writers: set[object] = set()

    def track(self, call: LiveCall) -> State:
        """Follow a launched call if its group allows, and return its state."""
        if self.dump is None and not self.has_warned:
            self.has_warned = True
            warn("this torch hides NCCL's progress, so GPU and network faults cannot be named")
        # Sends and receives overwrite the same counters with numbers of their own.
        if self.dump is None or call.channel.peers:
            return State.UNKNOWN
        if (queue := self.queues.get(call.channel)) is None:
            queue = self.queues[call.channel] = deque(maxlen=len(self.journal.slots.owners))
        queue.append(call)
        return State.PENDING

    def poll(self) -> None:
        now = time.time_ns()
        if not self.queues:
            self.read_ns = now
            return
        for channel, queue in list(self.queues.items()):
            if not queue and channel.note["destroyed_at"]:
                del self.queues[channel]
        busy = [(channel, queue) for channel, queue in list(self.queues.items()) if queue]
        if busy and self.dump is not None:
            # No thread can take the GIL between this test and the dump.
            if self.table_writers:
                return
            statuses = json.loads(self.dump(False, False)).get("pg_status", {})
            for channel, queue in busy:
                self._apply(statuses.get(channel.status_key, {}), channel, queue, now)
        self.read_ns = now

    def _apply(
        self, status: dict[str, str], channel: Channel, queue: deque[LiveCall], now: int
    ) -> None:
        enqueued = int(status.get("last_enqueued_collective", -1))
        completed = int(status.get("last_completed_collective", -1))
        reliable = not channel.peers and completed <= enqueued
        while queue:
            call = queue[0]
            # Under blocking wait, or with the recorder off, the watchdog never mentions a call.
            unmentioned = call.seq > enqueued and now - call.issued_ns > ENQUEUE_PATIENCE_NS
            if reliable and call.seq <= completed:
                self.journal.close(call, State.FINISHED)
            elif reliable and not unmentioned and not channel.note["destroyed_at"]:
                return
            elif not call.finished_ns:
                call.state = State.UNKNOWN
                self.journal.slots.update(call)
            queue.popleft()
