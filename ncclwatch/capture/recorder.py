"""Turn each call that passes the dispatcher into a record, before the backend sees it."""

import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch._C._distributed_c10d import ProcessGroup, Work

from ncclwatch.capture.call_sites import CallSites, thread_name
from ncclwatch.capture.channels import Channel, Channels
from ncclwatch.capture.exceptions import ExceptionLog
from ncclwatch.capture.guard import describe
from ncclwatch.capture.journal import NO_BACKWARD, Journal, LiveCall
from ncclwatch.capture.nccl_status import NcclStatus
from ncclwatch.capture.signatures import Signature, tensors_at
from ncclwatch.capture.waits import Waits
from ncclwatch.model.ops import DTYPES, NO_PEER, REDUCE_OPS, Awaited, State
from ncclwatch.model.symptoms import NETWORK
from ncclwatch.trace.header import seal
from ncclwatch.trace.notes import Note, content_id, encode
from ncclwatch.trace.slots import ISSUE

DTYPE_CODES = {getattr(torch, str(name), None): code for code, name in enumerate(DTYPES)}
OTHER_DTYPE = DTYPES.index("other")
# Arguments are checked at once. A launch that raises later than this was waiting for its peers.
LONGEST_REJECTION_NS = 500_000_000


class Recorder:
    def __init__(self, journal: Journal, ids: Iterator[int], indexes: Iterator[int]) -> None:
        self.journal, self.indexes = journal, indexes
        self.channels = Channels(journal, ids)
        self.sites = CallSites(journal.notes)
        self.waits = Waits(journal)
        self.nccl = NcclStatus(journal)
        self.exceptions = ExceptionLog(journal)
        self.threads = threading.local()

    def issue(self, signature: Signature, args: tuple[Any, ...]) -> LiveCall | None:
        inputs, outputs = tensors_at(args, signature.inputs), tensors_at(args, signature.outputs)
        data = inputs or outputs
        marked = data or tensors_at(args, signature.device_marker)
        if not marked:
            return None
        # A tensor subclass must not see our questions.
        with torch._C.DisableTorchFunction():
            channel = self.channels.find(ProcessGroup.unbox(args[signature.group]), marked[0])
            numel_in = sum(map(torch.Tensor.numel, inputs))
            numel_out = numel_in if outputs is inputs else sum(map(torch.Tensor.numel, outputs))
            dtype = DTYPE_CODES.get(data[0].dtype, OTHER_DTYPE) if data else 0
        if channel is None:
            return None
        peer = NO_PEER if signature.peer is None else channel.global_rank(args[signature.peer])
        tag = 0 if signature.tag is None else args[signature.tag]
        reduce_op = 0 if signature.reduce_op is None else _reduce_code(args[signature.reduce_op])

        call = LiveCall()
        call.backward = torch._C._current_graph_task_id()
        site = self.sites.here(call.backward != NO_BACKWARD)
        call.channel, call.stack_id, call.from_cpp = channel, site.key[1], site.from_cpp
        call.thread, call.splits_id = self._thread(), self._splits(signature, args)
        call.state, call.finished_ns, call.followed = State.PENDING, 0, False
        call.issued_ns = call.blocked_ns = time.time_ns()
        call.index, call.awaited, call.overlap = next(self.indexes), Awaited.AT_ONCE, 0
        self.exceptions.note_handled(call.index)
        if signature.is_collective:
            lane = channel.collectives
            _settle_count(channel)
        else:
            lane = channel.lane(signature.role, peer)
        if channel.is_nccl and lane.latest is None:
            self.nccl.table_writers.add(call)
        lane.count += 1
        call.lane, call.seq = lane, lane.count
        call.issue = seal(
            ISSUE.pack(
                *(call.index, call.seq, call.issued_ns, numel_in, numel_out),
                *(call.thread, call.stack_id, call.splits_id),
                *(tag, channel.id, peer, signature.code, dtype, reduce_op),
            )
        )
        self.journal.add(call)
        return call

    def launched(self, call: LiveCall, signature: Signature, result: Any) -> None:
        channel = call.channel
        previous, call.lane.latest = call.lane.latest, call
        if not signature.returns_work:
            self.journal.close(call, State.FINISHED)
            return
        call.state, call.blocked_ns = State.UNKNOWN, 0
        if channel.is_nccl:
            self.nccl.table_writers.discard(call)
            if signature.is_collective:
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
        # From torch 2.8, a synchronous NCCL call has no work.
        work = Work.unbox(result[-1] if type(result) is tuple else result)
        if work is not None:
            self.waits.expect(call, work, previous)
        self.journal.slots.update(call)

    def launch_failed(self, call: LiveCall, error: BaseException) -> None:
        channel, lane = call.channel, call.lane
        self.nccl.table_writers.discard(call)
        if channel.is_nccl and lane is channel.collectives:
            rejected = _settle_count(channel) < call.seq
        else:
            at_once = time.time_ns() - call.issued_ns < LONGEST_REJECTION_NS
            rejected = at_once and not NETWORK.search(describe(error))
            if rejected:
                lane.count -= 1
        if not rejected:
            lane.latest = call
        self.journal.close(call, State.REJECTED if rejected else State.FAILED, error)

    def _thread(self) -> int:
        ident = threading.get_ident()
        if not vars(self.threads) or (Note.THREAD, ident) not in self.journal.notes.stored:
            self.journal.notes.put(Note.THREAD, ident, thread_name())
            self.threads.named = True
        return ident

    def _splits(self, signature: Signature, args: tuple[Any, ...]) -> int:
        if signature.input_splits is not None and signature.output_splits is not None:
            splits = [args[signature.input_splits], args[signature.output_splits]]
        elif signature.splits_by_tensor:
            lists = (tensors_at(args, signature.inputs), tensors_at(args, signature.outputs))
            splits = [[tensor.numel() for tensor in tensors] for tensors in lists]
        else:
            return 0
        if not any(splits):
            return 0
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


def _reduce_code(boxed: Any) -> int:
    read = getattr(boxed, "op", None)  # absent in torch 2.6 and older
    code = read() + 1 if read else 0
    return code if code < len(REDUCE_OPS) else 0
