"""Exact call sites: the Python stack, out to the user's own frames, stored once for each."""

import os
import sys
import threading
import weakref
from dataclasses import dataclass
from functools import partial
from types import CodeType, FrameType

import torch
from torch.distributed import distributed_c10d

from ncclwatch.model.collector import no_garbage_collection
from ncclwatch.model.frames import library_of
from ncclwatch.trace.notes import Note, NoteWriter, content_id, encode

OUR_HOOKS = os.path.dirname(__file__) + os.sep
TORCH = os.path.dirname(torch.__file__) + os.sep
MOST_KNOWN_PATHS = 32_768
# Walking a stack costs more than all the rest of a record, so it stops at this many of them.
OWN_FRAMES = 6
RawFrame = tuple[str, str, int]
Linked = tuple[RawFrame, "Linked"] | None  # outermost first


@dataclass(slots=True)
class Site:
    id: int
    payload: bytes
    in_c10d: bool  # issued by one of `torch.distributed`'s Python functions
    from_cpp: bool  # issued by torch's own C++, which will wait for it out of our sight
    noted_in: int = -1  # the area of notes that holds it


class Path:
    """The inner frames of some stacks. All paths form a tree, which grows outwards."""

    __slots__ = (
        *("__weakref__", "callers", "code", "frames"),
        *("own_frames_wanted", "runs_backward", "site"),
    )
    code: "weakref.ref[CodeType]"

    def __init__(self, frames: Linked, own_frames_wanted: int, runs_backward: bool) -> None:
        self.frames, self.own_frames_wanted = frames, own_frames_wanted
        self.runs_backward = runs_backward
        self.callers: dict[int, Path] = {}
        self.site: Site | None = None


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
        self._start_over()

    def at(self, frame: FrameType | None, in_backward: bool) -> Site:
        path = self.root
        while path.own_frames_wanted:
            if frame is None:
                # On a GPU, backward runs on a thread of the autograd engine, with no user code.
                frame = _caller_of_backward() if in_backward and not path.runs_backward else None
                if frame is None:
                    break
            place = id(frame.f_code) + (frame.f_lasti << 48)
            path = path.callers.get(place) or self._extend(path, place, frame)
            frame = frame.f_back
        site = path.site or _learn_site(path)
        if site.noted_in != (area := self.notes.area):
            self.notes.store((Note.STACK, site.id), site.payload)
            site.noted_in = area
        return site

    def _extend(self, inner: Path, place: int, frame: FrameType) -> Path:
        self.paths_left -= 1
        if self.paths_left < 0:
            self._start_over()
        code = frame.f_code
        is_ours = code.co_filename.startswith(OUR_HOOKS)
        path = Path(
            inner.frames if is_ours else (raw_frame(code, frame.f_lineno), inner.frames),
            inner.own_frames_wanted - (not is_ours and library_of(code.co_filename) is None),
            inner.runs_backward or _runs_backward(frame),
        )
        # The id of freed code is reused, and holding on to compiled code would hold its tensors.
        path.code = weakref.ref(code, partial(_prune, weakref.ref(inner), place))
        inner.callers[place] = path
        return path

    def _start_over(self) -> None:
        self.root, self.paths_left = Path(None, OWN_FRAMES, False), MOST_KNOWN_PATHS


def _prune(inner: "weakref.ref[Path]", place: int, _: object) -> None:
    if path := inner():
        path.callers.pop(place, None)


def _learn_site(path: Path) -> Site:
    stack, frames = [], path.frames
    while frames:
        outermost, frames = frames
        stack.append(outermost)
    payload, caller = encode(stack), stack[-1][0] if stack else TORCH
    in_torch = caller.startswith(TORCH) or "/torchinductor_" in caller
    in_c10d = caller == distributed_c10d.__file__
    path.site = Site(content_id(payload), payload, in_c10d, in_torch and not in_c10d)
    return path.site


def _caller_of_backward() -> FrameType | None:
    callers = list(filter(_runs_backward, current_frames().values()))
    return callers[0] if len(callers) == 1 else None


def _runs_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"
