"""What went wrong, and when. Whatever follows the first failure may be a mere consequence."""

import re
import signal
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ncclwatch.model.calls import DESTROY
from ncclwatch.model.frames import Stack
from ncclwatch.model.job import NS, Job, Rank
from ncclwatch.model.ops import OPS, State
from ncclwatch.model.process import Ending, Origin, Raised
from ncclwatch.model.symptoms import TIMEOUT, is_about_peers, is_echo

# A call that says "timed out" sooner than this found its connection already broken.
SHORTEST_LIMIT = 0.5
# A teardown this close to the sight of an exception was made while handling it.
UNWINDING_SECONDS = 0.5


@dataclass(frozen=True)
class Failure:
    rank: int
    at: float  # on the job's timeline
    text: str  # follows the rank's name
    stack: Stack
    echo: bool  # the backend's word that a peer is gone or late
    call: str | None = None  # the op or function that failed
    timed_out_after: float | None = None
    exception: str | None = None
    ending: Ending | None = None

    @property
    def exit_code(self) -> int | None:
        return self.ending.exit_code if self.ending else None

    @property
    def is_timed_exactly(self) -> bool:
        return self.ending is None or self.ending.witnessed or bool(self.ending.script_ended_at)

    @property
    def ending_is_unexplained(self) -> bool:
        return self.ending is not None and self.ending.exit_code is None

    @property
    def after_clean_end(self) -> bool:
        """The script ended well, and then something killed the process."""
        ending = self.ending
        if ending is None or ending.exception or not ending.script_ended_at:
            return False
        return (ending.exit_code or 0) < 0


def failures_in(job: Job, offsets: dict[str, float]) -> list[Failure]:
    """Earliest first."""
    found: list[Failure] = []
    for rank in job.ranks.values():
        found += [*_own_end(rank, offsets[rank.host]), *_failed_calls(rank, offsets[rank.host])]
    return sorted(found, key=lambda failure: failure.at)


def first_of_each_rank(failures: list[Failure]) -> dict[int, Failure]:
    first: dict[int, Failure] = {}
    for failure in failures:
        first.setdefault(failure.rank, failure)
    return first


def as_failure(rank: Rank, raised: Raised, offset: float) -> Failure:
    text, echo = f"raised {raised.exception.splitlines()[0]}", is_echo(raised.exception)
    at = raised.at - offset
    return Failure(rank.rank, at, text, raised.stack, echo, exception=raised.exception)


def _own_end(rank: Rank, offset: float) -> Iterator[Failure]:
    ending = rank.ending
    if (ending and ending.clean) or rank.recording_ended is not None:
        return
    handled = [raised for raised in rank.raised if raised.origin is Origin.HANDLED][-1:]
    if ending and ending.exception:
        # It was raised before any `finally` block that it passed on its way out.
        since = min([ending.at, *(h.at for h in handled if h.exception == ending.exception)])
        text, echo = ending.describe(), is_echo(ending.exception)
        at, error = since - offset, ending.exception
        yield Failure(rank.rank, at, text, ending.stack, echo, exception=error, ending=ending)
    elif handled and _tore_down_after(rank, handled[0]):
        yield as_failure(rank, handled[0], offset)
    elif ending:
        at = (ending.died_at if (ending.exit_code or 0) < 0 else None) or ending.at
        yield Failure(rank.rank, at - offset, ending.describe(), ending.stack, False, ending=ending)


def _tore_down_after(rank: Rank, raised: Raised) -> bool:
    """Whether its last act was to destroy the world from an `except` or `finally` block."""
    last = rank.setup_calls[-1] if rank.setup_calls else None
    if last is None or last.function != DESTROY or last.members or raised.call_index:
        return False
    interrupted = raised.exception.startswith("KeyboardInterrupt")
    return not interrupted and abs(last.issued_at - raised.at) < UNWINDING_SECONDS


def _failed_calls(rank: Rank, offset: float) -> Iterator[Failure]:
    ending, records = rank.ending, rank.columns
    fatal_error = (ending.exception or "") if ending and not ending.clean else ""
    # The rank's other threads carry on, but the one that it ended has not got over it.
    fatal_error += "".join(r.exception for r in rank.raised if r.origin is Origin.THREAD)
    failed = records["state"] == State.FAILED.value
    if not failed.any() and not any(setup.error for setup in rank.setup_calls[-1:]):
        return
    issued_well = records["issued_ns"][~failed & (records["state"] != State.REJECTED.value)]
    carried_on_at = issued_well.max(initial=0) / NS
    calls = [rank.call(int(row)) for row in np.flatnonzero(failed)[-64:]]
    attempts = [(c.op, c.issued_at, c.finished_at, c.error, c.stack) for c in calls] + [
        (s.function, s.issued_at, s.finished_at, s.error, s.stack) for s in rank.setup_calls[-1:]
    ]
    for name, issued_at, failed_at, error, stack in attempts:
        if not error or not failed_at or not is_about_peers(error):
            continue
        if carried_on_at < failed_at or error[:100] in fatal_error:
            waited = failed_at - issued_at
            limit = waited if TIMEOUT.search(error) and waited >= SHORTEST_LIMIT else None
            text = f"failed in {'a call' if name == OPS[0].name else name} with {_gist(error)}"
            yield Failure(rank.rank, failed_at - offset, text, stack, True, name, limit, error)


def _gist(error: str) -> str:
    """Without the backend's own source path, or its general hints."""
    return re.sub(r"\[\S+\.\w+:\d+\] |\. This is typically.*", "", error.splitlines()[0])


def was_aborted_by_backend(failure: Failure) -> bool:
    """Gloo's and NCCL's own threads abort a rank, often for the fault of another."""
    ending = failure.ending
    return bool(ending and ending.exit_code == -signal.SIGABRT and not ending.stack)
