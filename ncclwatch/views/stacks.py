"""A stack as a short trail: the user's frames by name, and library frames folded."""

from collections.abc import Iterator
from itertools import groupby

from ncclwatch.model.frames import Frame, Stack, framework_frame, own_frames
from ncclwatch.model.verdict import Finding
from ncclwatch.model.wording import counted

LIBRARIES_NAMED = 3
WHOLE_TRAIL = ("culprit", "helper")


def steps_of(finding: Finding, most_steps: int) -> list[str]:
    if finding.part in WHOLE_TRAIL:
        return trail(finding.stack, most_steps)
    # Calls that are compared often differ only in who called a shared helper.
    return call_site(finding.stack, 2 if finding.part in ("call", "cause") else 1)


def trail(stack: Stack, most_steps: int) -> list[str]:
    """Outermost first. It starts at the user's code, and drops its outer steps if too long."""
    start = next((i for i, frame in enumerate(stack) if frame.library is None), 0)
    steps = list(_steps(stack[start:], framework_frame(stack)))
    return steps if len(steps) <= most_steps else ["...", *steps[1 - most_steps :]]


def call_site(stack: Stack, depth: int) -> list[str]:
    """Where a call was made: the user's line, and the framework's if that stands in between."""
    frames = [*own_frames(stack)[-depth:], framework_frame(stack)]
    return [_named(frame) for frame in frames if frame] or [_named(f) for f in stack[-1:]]


def _steps(stack: Stack, named: Frame | None) -> Iterator[str]:
    runs = groupby(enumerate(stack), lambda item: item[1].library is None or item[1] is named)
    for by_name, run in runs:
        places, frames = zip(*run, strict=True)
        if by_name:
            yield from (name for name, _ in groupby(map(_named, frames)))
        elif places[-1] < len(stack) - 1:
            yield _folded(frames)
        else:  # the innermost function tells what the library is doing
            yield from [_folded(frames[:-1])] if len(frames) > 1 else []
            yield frames[-1].function


def _folded(frames: Stack) -> str:
    libraries = list(dict.fromkeys(str(frame.library) for frame in frames))
    more = ", ..." if len(libraries) > LIBRARIES_NAMED else ""
    return f"({counted(len(frames), 'frame')} in {', '.join(libraries[:LIBRARIES_NAMED])}{more})"


def _named(frame: Frame) -> str:
    inside = f"{frame.library}/" if frame.library and frame.library not in frame.place else ""
    return f"{inside}{frame.place} {frame.function}"
