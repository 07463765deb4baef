"""Exact call sites: the whole Python stack, stored once for each distinct one."""

import os
import sys
import threading
import weakref
from types import CodeType, FrameType
from typing import NamedTuple

import torch
from torch.distributed import distributed_c10d

from ncclwatch.model.collector import no_garbage_collection
from ncclwatch.trace.notes import Key, Note, NoteWriter, content_id, encode

OUR_HOOKS = os.path.dirname(__file__) + os.sep
TORCH = os.path.dirname(torch.__file__) + os.sep
MOST_CACHED_SITES = 4096
RawFrame = tuple[str, str, int]


class Site(NamedTuple):
    key: Key
    payload: bytes
    from_cpp: bool  # issued by torch's own C++, such as DDP's reducer or a functional collective


def frames_from(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def raw_frame(code: CodeType, line: int | None) -> RawFrame:
    return code.co_filename, getattr(code, "co_qualname", code.co_name), line or 0


def raw_stack(frames: list[FrameType]) -> list[RawFrame]:
    """Outermost first, without our hooks."""
    stack = (raw_frame(frame.f_code, frame.f_lineno) for frame in reversed(frames))
    return [frame for frame in stack if not frame[0].startswith(OUR_HOOKS)]


def current_frames() -> dict[int, FrameType]:
    # A collection inside this call can deadlock CPython 3.11 (cpython gh-106883).
    with no_garbage_collection():
        return sys._current_frames()


def thread_name() -> str:
    # `current_thread()` would register a foreign thread with `threading` for good.
    ident = threading.get_ident()
    names = (thread.name for thread in threading.enumerate() if thread.ident == ident)
    return next(names, "native thread")


class CallSites:
    def __init__(self, notes: NoteWriter) -> None:
        self.notes = notes
        self.sites: dict[int, Site] = {}
        self.code_refs: dict[int, list[weakref.ref[CodeType]]] = {}

    def here(self, in_backward: bool) -> Site:
        frames = frames_from(sys._getframe(2))
        # On a GPU, backward runs on a thread of the autograd engine, which has no user code on it.
        if in_backward and not any(map(_runs_backward, frames)):
            callers = list(filter(_runs_backward, current_frames().values()))
            if len(callers) == 1:
                frames += frames_from(callers[0])
        identity = hash(tuple([(id(frame.f_code), frame.f_lasti) for frame in frames]))
        site = self.sites.get(identity) or self._learn(identity, frames)
        if site.key not in self.notes.stored:
            self.notes.store(site.key, site.payload)
        return site

    def _learn(self, identity: int, frames: list[FrameType]) -> Site:
        if len(self.code_refs) >= MOST_CACHED_SITES:
            self.sites.clear()
            self.code_refs.clear()
        stack = raw_stack(frames)
        payload = encode(stack)
        caller = stack[-1][0] if stack else TORCH
        in_torch = caller.startswith(TORCH) or "/torchinductor_" in caller
        from_cpp = in_torch and caller != distributed_c10d.__file__
        site = self.sites[identity] = Site((Note.STACK, content_id(payload)), payload, from_cpp)

        # The id of freed code is reused, and holding on to compiled code would hold its tensors.
        def forget(_: object) -> None:
            self.sites.pop(identity, None)
            self.code_refs.pop(identity, None)

        self.code_refs[identity] = [weakref.ref(frame.f_code, forget) for frame in frames]
        return site


def _runs_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"
