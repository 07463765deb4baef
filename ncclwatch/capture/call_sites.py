"""Exact call sites: the Python stack, out to the user's own frames, stored once for each."""

import os
import sys
import threading
import weakref
from dataclasses import dataclass
from types import CodeType, FrameType

import torch
from torch.distributed import distributed_c10d

from ncclwatch.model.collector import no_garbage_collection
from ncclwatch.model.frames import library_of
from ncclwatch.trace.notes import Key, Note, NoteWriter, content_id, encode

OUR_HOOKS = os.path.dirname(__file__) + os.sep
TORCH = os.path.dirname(torch.__file__) + os.sep
MOST_CACHED_SITES = 4096
# Walking a stack costs more than all the rest of a record, so it stops at this many of them.
OWN_FRAMES = 6
Identity = tuple[int, ...]
RawFrame = tuple[str, str, int]


@dataclass(frozen=True, slots=True)
class Site:
    id: int
    key: Key
    payload: bytes
    in_c10d: bool  # issued by one of `torch.distributed`'s Python functions
    from_cpp: bool  # issued by torch's own C++, which will wait for it out of our sight


class OwnFiles(dict[str, bool]):
    def __missing__(self, file: str) -> bool:
        if len(self) > MOST_CACHED_SITES:
            self.clear()
        self[file] = is_own = library_of(file) is None and not file.startswith(OUR_HOOKS)
        return is_own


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
        self.sites: dict[Identity, Site] = {}
        self.own_files = OwnFiles()
        self.code_refs: dict[Identity, list[weakref.ref[CodeType]]] = {}

    def at(self, innermost: FrameType | None, in_backward: bool) -> Site:
        frames, places = [], []
        frame, wanted, is_own = innermost, OWN_FRAMES, self.own_files
        if frame is None and in_backward:
            frame = _caller_of_backward()
        while frame is not None and wanted:
            code = frame.f_code
            frames.append(frame)
            places.append(id(code) + (frame.f_lasti << 48))
            wanted -= is_own[code.co_filename]
            frame = frame.f_back
            # On a GPU, backward runs on a thread of the autograd engine, with no user code on it.
            if frame is None and in_backward and not any(map(_runs_backward, frames)):
                frame = _caller_of_backward()
        site = self.sites.get(identity := tuple(places)) or self._learn(identity, frames)
        if site.key not in self.notes.stored:
            self.notes.store(site.key, site.payload)
        return site

    def _learn(self, identity: Identity, frames: list[FrameType]) -> Site:
        if len(self.code_refs) >= MOST_CACHED_SITES:
            self.sites.clear()
            self.code_refs.clear()
        stack = raw_stack(frames)
        payload = encode(stack)
        caller = stack[-1][0] if stack else TORCH
        in_torch = caller.startswith(TORCH) or "/torchinductor_" in caller
        in_c10d, stack_id = caller == distributed_c10d.__file__, content_id(payload)
        key = Note.STACK.value, stack_id
        site = self.sites[identity] = Site(
            stack_id, key, payload, in_c10d, in_torch and not in_c10d
        )

        # The id of freed code is reused, and holding on to compiled code would hold its tensors.
        def forget(_: object) -> None:
            self.sites.pop(identity, None)
            self.code_refs.pop(identity, None)

        self.code_refs[identity] = [weakref.ref(frame.f_code, forget) for frame in frames]
        return site


def _caller_of_backward() -> FrameType | None:
    callers = list(filter(_runs_backward, current_frames().values()))
    return callers[0] if len(callers) == 1 else None


def _runs_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"
