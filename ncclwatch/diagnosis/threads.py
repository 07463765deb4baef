"""A rank that waits on one thread may still be free to move on another."""

from collections.abc import Iterable

from ncclwatch.diagnosis.activity import activity_of
from ncclwatch.diagnosis.sighting import samples_during
from ncclwatch.diagnosis.standing import Standing
from ncclwatch.diagnosis.wait import Wait
from ncclwatch.model.frames import own_frames
from ncclwatch.model.process import MAIN_THREAD, Sample, ThreadSample


def is_free(own_waits: list[Wait], needed_by: Wait) -> bool:
    """Whether the thread that owes a call to `needed_by` is held up by none of the rank's waits."""
    standing, blocked = own_waits[0].waiter, {wait.thread for wait in own_waits}
    if not all(wait.on_host for wait in own_waits):
        return False  # a device's queue is shared by all threads
    sample = _best_sample(standing, needed_by)
    running = {thread.name: thread for thread in sample.threads} if sample else {}
    owing = standing.thread_for(needed_by.lane, needed_by.thread, running.keys())
    if owing in blocked:
        return False
    if sample is None or sample.cpu is None or owing not in running:
        return all(wait.is_listening for wait in own_waits)
    # A lock may be held by the very thread that waits.
    return not activity_of(sample, running[owing]).is_lock


def cannot_move(own_waits: list[Wait]) -> bool:
    """Whether none of the rank's threads could go on to make the call that others need."""
    standing, blocked = own_waits[0].waiter, {wait.thread for wait in own_waits}
    if standing.is_frozen:
        return False  # its waits may be over without its having noted so
    if not any(wait.on_host for wait in own_waits):
        return True
    sample = _best_sample(standing, own_waits[0])
    if sample is None:
        return blocked.issuperset([MAIN_THREAD, *standing.thread_names])
    others = (thread for thread in _of_the_script(sample.threads) if thread.name not in blocked)
    return all(thread.locked_for_good for thread in others)


def _best_sample(standing: Standing, wait: Wait) -> Sample | None:
    samples = [sample for sample in samples_during(standing, wait) if sample.threads]
    return max(samples, key=lambda sample: (sample.cpu is not None, sample.at), default=None)


def _of_the_script(threads: Iterable[ThreadSample]) -> Iterable[ThreadSample]:
    for thread in threads:
        is_timer = thread.stack and all(frame.library == "threading" for frame in thread.stack)
        if own_frames(thread.stack) or is_timer or thread.name == MAIN_THREAD:
            yield thread
