"""Pick the stack that best shows where a rank was during a wait."""

import math
from dataclasses import dataclass, field

from ncclwatch.diagnosis.activity import Activity, activity_of, cpu_of, is_busy
from ncclwatch.diagnosis.standing import Standing
from ncclwatch.diagnosis.wait import Wait
from ncclwatch.model.frames import Stack, own_frames
from ncclwatch.model.job import NS
from ncclwatch.model.process import MAIN_THREAD, Sample, ThreadSample

# A rank is often stuck, and sampled, a little before anyone waits for it.
SLACK_SECONDS = 1.0
LEAST_IO_BYTES = 100_000
NO_THREAD = ThreadSample(0, "", ())


@dataclass(frozen=True)
class Sighting:
    stack: Stack
    activity: Activity | None = None
    cpu: float | None = None
    current: bool = True  # False if the rank may have moved on since
    helpers: dict[Stack, list[str]] = field(default_factory=dict)  # names, by where they are
    problem: str | None = None
    progress: str = ""


def sight(standing: Standing, wait: Wait) -> Sighting:
    rank = standing.rank
    samples = samples_during(standing, wait)
    if not samples:
        interrupted = rank.ending.stack if rank.ending else ()
        return Sighting(interrupted or standing.last_call_site, current=bool(interrupted))

    # The rank's own report has no counters, so it wins only if it shows the rank elsewhere.
    latest = samples[-1]
    measured = next((s for s in reversed(samples) if s.cpu is not None), latest)
    places = (own_frames(_thread(s, standing, wait).stack)[-1:] for s in (latest, measured))
    sample = measured if len(set(places)) == 1 else latest
    thread = _thread(sample, standing, wait)
    activity = activity_of(sample, thread)
    out_of_date = sample.self_reported_at is not None and (sample.frozen or standing.stopped)
    return Sighting(
        stack=thread.stack or standing.last_call_site,
        activity=activity,
        cpu=cpu_of(sample, thread),
        current=bool(thread.stack) and not out_of_date,
        helpers=_helpers(sample, thread) if activity.waits_on_helpers else {},
        problem=measured.problem,
        progress=_progress(samples, measured, standing, wait),
    )


def samples_during(standing: Standing, wait: Wait) -> list[Sample]:
    """Failing those, the first one afterwards, if the rank had still made no call by then."""
    began, ended = (t + standing.offset for t in (wait.since, standing.at))
    issued_ns = standing.columns["issued_ns"]
    next_call_at = min(issued_ns[issued_ns > standing.at_ns][:1] / NS, default=math.inf)
    samples = [s for s in standing.rank.samples if began - SLACK_SECONDS <= s.at < next_call_at]
    return [sample for sample in samples if sample.at <= ended] or samples[:1]


def _thread(sample: Sample, standing: Standing, wait: Wait) -> ThreadSample:
    """The thread that should have made the call."""
    owing = standing.thread_for(wait.lane, wait.thread, [thread.name for thread in sample.threads])
    return max(
        sample.threads,
        key=lambda t: (bool(own_frames(t.stack)), t.name == owing, t.name == MAIN_THREAD),
        default=NO_THREAD,
    )


def _progress(samples: list[Sample], measured: Sample, standing: Standing, wait: Wait) -> str:
    """Whether it is getting anywhere, as far as the samples tell."""
    stacks = {own_frames(_thread(s, standing, wait).stack) for s in samples} - {()}
    thread = _thread(measured, standing, wait)
    if (measured.io_bytes_per_second or 0) >= LEAST_IO_BYTES:
        return f"advancing at {(measured.io_bytes_per_second or 0) / 1e6:,.1f} MB/s"
    # A loop that never ends moves from line to line too.
    if len({(*(frame.place for frame in s[:-1]), s[-1].function) for s in stacks}) > 1:
        return "advancing"
    if is_busy(measured, thread):
        return "in this same call in every sample" if len(samples) > 1 else ""
    return "" if measured.cpu is None else "not advancing"


def _helpers(sample: Sample, main: ThreadSample) -> dict[Stack, list[str]]:
    """The rank's other threads and children, less those that idle in library code."""
    others = [t for t in sample.threads if t is not main and (t.holds_gil or not sample.frozen)]
    named = [(f"thread {thread.name}", thread.stack) for thread in others]
    if not sample.frozen:
        named[:0] = [(f"child {c.pid}", _since_fork(c.stack)) for c in sample.children]
    helpers: dict[Stack, list[str]] = {}
    for name, stack in named:
        fetching = any(frame.file.endswith("/_utils/fetch.py") for frame in stack)
        if own_frames(stack) or fetching or (sample.frozen and stack):
            helpers.setdefault(stack, []).append(name)
    return helpers


def _since_fork(stack: Stack) -> Stack:
    """A forked child's stack begins with the frames of its parent."""
    starts = [
        place
        for place, frame in enumerate(stack)
        if frame.library == "multiprocessing" and frame.function.endswith("_bootstrap")
    ]
    return stack[starts[-1] :] if starts else stack
