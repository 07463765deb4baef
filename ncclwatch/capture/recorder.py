"""Turn each call that a hook has seen into a record, before the backend sees it."""

import threading
from collections.abc import Iterator
from sys import exc_info
from time import sleep, time_ns
from types import FrameType
from typing import Any

import torch

from ncclwatch.capture.call_sites import CallSites, thread_name
from ncclwatch.capture.channels import Channel, Channels
from ncclwatch.capture.exceptions import ExceptionLog
from ncclwatch.capture.gil import GilHurry
from ncclwatch.capture.guard import describe
from ncclwatch.capture.journal import NO_BACKWARD, Journal, LiveCall
from ncclwatch.capture.nccl_status import NcclStatus
from ncclwatch.capture.shortcuts import close_shortcuts
from ncclwatch.capture.signatures import Signature
from ncclwatch.capture.waits import Waits, address_of, let_callbacks_finish
from ncclwatch.model.ops import DTYPES, NO_PEER, REDUCE_OPS, State
from ncclwatch.model.symptoms import NETWORK
from ncclwatch.trace.notes import Note, content_id, encode
from ncclwatch.trace.slots import ISSUE

DTYPE_CODES = {getattr(torch, str(name), None): code for code, name in enumerate(DTYPES)}
DTYPE_CODES[None] = 0
REDUCE_CODES: dict[int | None, int] = {code - 1: code for code in range(1, len(REDUCE_OPS))}
OTHER_DTYPE = DTYPES.index("other")
# Arguments are checked at once. A launch that raises later than this was waiting for its peers.
LONGEST_REJECTION_NS = 500_000_000
GLOO_SETTLING_SECONDS = 0.01
current_backward_pass, pack_issue = torch._C._current_graph_task_id, ISSUE.pack


class ThreadState(threading.local):
    """Not looked up by id, since a new thread may get that of one that has ended."""

    ident = 0
    noted_in = -1  # the area of notes that holds its name


class Recorder:
    def __init__(self, journal: Journal, ids: Iterator[int], indexes: Iterator[int]) -> None:
        self.journal, self.indexes = journal, indexes
        self.channels = Channels(journal, ids)
        self.sites = CallSites(journal.notes)
        self.waits = Waits(journal)
        self.nccl = NcclStatus(journal)
        self.exceptions = ExceptionLog(journal)
        self.gil = GilHurry()
        self.threads = ThreadState()

    def issue(
        self,
        signature: Signature,
        caller: FrameType | None,
        group: Any,
        device_type: str | None,
        dtype: Any,
        numel_in: int,
        numel_out: int,
        peer: int | None,  # in the group
        reduce_op: int | None,  # as c10d numbers it
        is_sync: bool,
        tag: int = 0,
        splits: list[list[int]] | None = None,
    ) -> LiveCall | None:
        """The hot path. None where the group has no backend for the device."""
        channel = self.channels.of(group).get(device_type)
        if channel is None:
            return None
        peer = NO_PEER if peer is None else channel.global_rank(peer)
        splits_id = self._note_splits(splits) if splits and any(splits) else 0
        backward = current_backward_pass()
        site = self.sites.at(caller, backward != NO_BACKWARD)
        if self.threads.noted_in != self.journal.notes.area:
            self._note_thread()
        index, thread = next(self.indexes), self.threads.ident
        if self.exceptions.last_handled or exc_info()[1] is not None:
            self.exceptions.note_handled(index)
        lane = (
            channel.collectives if signature.is_collective else channel.lane(signature.role, peer)
        )
        if channel.is_nccl:
            _settle_count(channel)
        lane.count = seq = lane.count + 1
        now = time_ns()
        call = LiveCall(index, seq, now, channel, lane, thread, site, splits_id, backward)
        # `torch.distributed`'s own functions wait as soon as such a call is launched.
        call.is_sync = is_sync and channel.on_host and site.in_c10d
        if channel.is_nccl and lane.latest is None:
            self.nccl.table_writers.add(call)
        call.issue = pack_issue(
            index,
            seq,
            now,
            numel_in,
            numel_out,
            thread,
            site.id,
            splits_id,
            tag,
            channel.id,
            peer,
            signature.code,
            DTYPE_CODES.get(dtype, OTHER_DTYPE),
            REDUCE_CODES.get(reduce_op, 0),
        )
        self.journal.add(call)
        return call

    def returned_finished(self, call: LiveCall) -> None:
        call.lane.latest = call
        self.journal.close(call, State.FINISHED)

    def launched(self, call: LiveCall, work: Any) -> None:
        """From torch 2.8, a synchronous NCCL call has no work."""
        channel = call.channel
        previous, call.lane.latest = call.lane.latest, call
        if call.is_sync and work is not None:
            self.waits.calls[address_of(work)] = call
            return
        call.state, call.blocked_ns, call.is_sync = State.UNKNOWN, 0, False
        if call.backward != NO_BACKWARD and call.site.from_cpp:
            self.gil.after_launch(call.issued_ns, time_ns())
        if channel.is_nccl:
            self.nccl.table_writers.discard(call)
            if call.lane is channel.collectives:
                # Only the backend knows whether the call was coalesced with others.
                call.seq = _settle_count(channel)
        if not channel.on_host and _is_capturing():
            self.journal.close(call, State.CAPTURED)
            if not channel.note.get("has_graphs"):
                channel.note["has_graphs"] = True
                self.journal.notes.put(Note.GROUP, channel.id, channel.note)
            return
        if channel.is_nccl:
            call.state = self.nccl.track(call)
        if work is not None:
            self.waits.expect(call, work, previous)
        self.journal.slots.update(call)

    def launch_failed(self, call: LiveCall, error: BaseException) -> None:
        channel, lane = call.channel, call.lane
        self.nccl.table_writers.discard(call)
        if channel.is_nccl and lane is channel.collectives:
            rejected = _settle_count(channel) < call.seq
        else:
            at_once = time_ns() - call.issued_ns < LONGEST_REJECTION_NS
            rejected = at_once and not NETWORK.search(describe(error))
            if rejected:
                lane.count -= 1
        if not rejected:
            lane.latest = call
        self.journal.close(call, State.REJECTED if rejected else State.FAILED, error)

    def before_teardown(self, group: Any) -> None:
        self.exceptions.note_handled()
        close_shortcuts(None if group is torch.distributed.group.WORLD else group)
        # Whatever drops a Gloo group last may hold the GIL while it joins the group's threads.
        let_callbacks_finish(patience=1.0)
        # Those threads also need it to free the last call's tensors, with or without us.
        if any(channel.on_host for channel in self.channels.all()):
            sleep(GLOO_SETTLING_SECONDS)

    def _note_thread(self) -> None:
        notes, thread = self.journal.notes, self.threads
        thread.ident, thread.noted_in = threading.get_ident(), notes.area
        notes.put(Note.THREAD, thread.ident, thread_name())

    def _note_splits(self, splits: list[list[int]]) -> int:
        payload = encode(splits)
        splits_id = content_id(payload)
        self.journal.notes.store((Note.SPLITS, splits_id), payload)
        return splits_id


def _settle_count(channel: Channel) -> int:
    """NCCL's own counter has the last word, so that our numbers equal the watchdog's."""
    if channel.is_nccl and (count := channel.backend_count()) is not None:
        channel.collectives.count = count
    return channel.collectives.count


def _is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
