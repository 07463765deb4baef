"""Stack frames, and which of them are the user's own."""

import re
import sys
from functools import lru_cache
from typing import NamedTuple

STANDARD_LIBRARY = re.compile(r".*/lib(?:64)?/python3\.\d+t?/([^/.]+)|<frozen ([^.>]+)")
INSTALLED_PACKAGE = re.compile(r".*/(?:site|dist)-packages/([^/.]+)")
GENERATED_CODE = re.compile(r"<(?:string|eval_with_key)>|.*/torchinductor_[^/]*/")
TORCH_CHECKOUT = re.compile(r".*/torch/(?:distributed|nn|autograd|utils|_dynamo|_ops\.py)\b")
# Code that only passes a call on, and so never explains it.
PLUMBING = sys.stdlib_module_names | {
    *("torch", "generated code", "typing_extensions", "wrapt", "numpy"),
    *("requests", "urllib3", "httpx", "httpcore", "grpc"),
}
PLUMBING_FILES = re.compile(r"/deepspeed/(comm|utils)/|/accelerate/(utils/|accelerator|state)")


class Frame(NamedTuple):
    file: str
    function: str
    line: int
    library: str | None = None  # the top-level package; None in the user's own code

    @property
    def place(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.line}"


Stack = tuple[Frame, ...]  # outermost first


@lru_cache(maxsize=8192)
def library_of(file: str) -> str | None:
    if "/ncclwatch/demo/" in file:  # a scenario plays the user's script
        return "ncclwatch" if file.endswith(("/catalog.py", "/__main__.py")) else None
    if match := INSTALLED_PACKAGE.match(file) or STANDARD_LIBRARY.match(file):
        return match[match.lastindex or 0]
    if TORCH_CHECKOUT.match(file):
        return "torch"
    return "generated code" if GENERATED_CODE.match(file) else None


def frame_at(file: str, function: str, line: int) -> Frame:
    return Frame(file, function, line, library_of(file))


def own_frames(stack: Stack) -> Stack:
    return tuple(frame for frame in stack if frame.library is None)


def framework_frame(stack: Stack) -> Frame | None:
    """The innermost frame of a framework that the user's code called into.

    It says more than the user's own line where that is just `trainer.train()`.
    """
    for frame in reversed(stack):
        if frame.library is None:
            break
        if frame.library not in PLUMBING and not PLUMBING_FILES.search(frame.file):
            return frame
    return None


def telling_frame(stack: Stack) -> Frame | None:
    """The frame to name when there is room for only one."""
    candidates = own_frames(stack) or stack
    return framework_frame(stack) or (candidates[-1] if candidates else None)
