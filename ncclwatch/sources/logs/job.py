"""Lay an attempt's facts out as a `Job`. A log keeps order, not time, so the times are made up."""

import signal
from functools import cached_property

from ncclwatch.model.errors import EvidenceError
from ncclwatch.model.groups import LARGEST_WORLD
from ncclwatch.model.job import Job, Rank
from ncclwatch.model.known_errors import recognize
from ncclwatch.model.process import Ending, Origin, Quote, Raised
from ncclwatch.model.symptoms import is_echo
from ncclwatch.sources.logs.facts import Attempt, Error, Exit, Said
from ncclwatch.sources.logs.owners import by_rank
from ncclwatch.sources.logs.waits import LoggedWaits

# A job that printed this much after a traceback, and nothing about its end, got over it.
LINES_THAT_OUTLIVE_AN_ERROR = 100
# Waits fail at this time. What came first lies before it, and the clean-up some seconds after.
FAILED_AT, SECONDS_A_LINE = 1e8, 1e-6
# The exit codes of a rank that was asked to end, or that a watchdog aborted.
CONSEQUENCES = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, -signal.SIGABRT)


def job_of(attempt: Attempt) -> Job:
    if max([attempt.world_size, *attempt.ranks]) > LARGEST_WORLD:
        raise EvidenceError(f"the log is from a job over the limit of {LARGEST_WORLD:,} ranks")
    return Layout(attempt).job()


class Layout:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.ranks, self.rest = by_rank(attempt)
        self.survived = self._drop_survived_errors()
        self.waits = LoggedWaits(attempt, self.ranks, self.rest, FAILED_AT)
        self.long_before = FAILED_AT - self.waits.longest - 2
        timeouts = [w.quote for said in self.ranks.values() for w in said.works if w.seconds]
        timeouts += [e.quote for said in self.ranks.values() for e in said.errors if e.seconds]
        self.first_timeout: dict[str, int] = {}
        for quote in sorted(timeouts):
            self.first_timeout.setdefault(quote.file, quote.line)
        self._adopt_lone_error()

    def job(self) -> Job:
        numbers = sorted({*self.ranks, *self.waits.in_view, *self.waits.silent})
        ranks = {number: self._rank(number) for number in numbers}
        job = Job(max(self.waits.world_size, max(numbers, default=-1) + 1), ranks)
        job.launcher_blames = self.attempt.launcher_blames
        errors = self._unowned_errors()
        job.unowned = sorted(map(self._raised, errors), key=lambda raised: raised.at)
        job.quotes = [work.quote for work in self.rest.works[:1]]
        job.quotes += filter(None, [self.attempt.failed_at, self.attempt.lost_store_at])
        job.has_failed = bool(self.attempt.is_fatal or errors or self.attempt.lost_store_at)
        if self.attempt.lost_store_at and not self.attempt.failed_at:
            job.notices.append("The store's host, usually rank 0's node, went away. Read its log.")
        if self.first_timeout and not self.waits.is_size_stated:
            job.notices.append(
                "The log states no world size, so other nodes may be missing from it."
            )
        if self.survived:
            job.notices.append(f"The job went on after the traceback at {self.survived}.")
        if self.attempt.is_folded:
            job.notices.append("Ray folded lines that differ in rank. Set RAY_DEDUP_LOGS=0.")
        return job

    def _unowned_errors(self) -> list[Error]:
        errors = self.rest.errors + (self.attempt.warnings if self.attempt.failed_at else [])
        end = self.rest.exit
        if end and end.code < 0 and end.code not in CONSEQUENCES and not self.has_other_cause:
            name = Ending(exit_code=end.code).describe().removeprefix("was killed by ")
            errors.append(Error(end.quote, f"{name}: it left no traceback"))
        return errors

    def _rank(self, number: int) -> Rank:
        said, sketch = self.ranks.get(number, Said()), self.waits.sketches[number]
        fatal = [error for error in said.errors if error.origin is Origin.FATAL]
        error = self._telling(fatal)
        quotes = [one.quote for one in (error, *said.works[:1], said.exit) if one]
        quotes[1:1] = [one.quote for one in said.counters[-1:] if not said.works]
        quotes += filter(None, [self.attempt.named_absent.get(number)])
        ending = self._ending(said, error)
        is_placed = bool(sketch.rows or number in self.waits.silent or sketch.memberships)
        return sketch.rank(
            number,
            "log",
            FAILED_AT + 10,
            host=said.host,
            pid=said.pid,
            ending=ending,
            raised=[self._raised(one) for one in said.errors if one not in fatal],
            quotes=quotes,
            is_placed=is_placed,
        )

    @staticmethod
    def _telling(errors: list[Error]) -> Error | None:
        """The first, or a fuller account of the same trouble."""
        alike = [error for error in errors if is_echo(error.text) == is_echo(errors[0].text)]
        return max(alike, key=lambda e: (bool(recognize(e.text)), bool(e.stack)), default=None)

    def _ending(self, said: Said, error: Error | None) -> Ending | None:
        code = said.exit.code if said.exit else None
        if error is not None:
            at = self._time_of(error) + (1 if said.works else 0)
            return Ending(at, error.text, error.stack, FAILED_AT + 9, code or 1)
        if said.exit is None or code is None:
            was_killed = self.attempt.killed_pids and self.attempt.is_over
            return Ending(died_at=FAILED_AT + 6, exit_code=-signal.SIGTERM) if was_killed else None
        is_own = not said.works and self._came_first(said.exit)
        cleaned_up_at = FAILED_AT + (9 if code == -signal.SIGKILL else 6)
        return Ending(died_at=self.long_before if is_own else cleaned_up_at, exit_code=code)

    def _came_first(self, end: Exit) -> bool:
        """Of a rank that ended without a word."""
        if end.code in CONSEQUENCES:
            return False
        if end.code > 0:  # a waiter that lost a peer exits with 1 too
            is_plain = end.is_first or end.code != 1 or not self.attempt.killed_pids
            return is_plain and not (self.first_timeout or self.rest.errors)
        # Launchers and schedulers follow SIGTERM with SIGKILL.
        is_clean_up = self.attempt.killed_pids or self.first_timeout or self.has_other_cause
        return end.is_first or end.code != -signal.SIGKILL or not is_clean_up

    @cached_property
    def has_other_cause(self) -> bool:
        everyone = (*self.ranks.values(), self.rest)
        raised = any(not is_echo(error.text) for said in everyone for error in said.errors)
        return raised or self.attempt.was_cancelled

    def _time_of(self, error: Error) -> float:
        quote = error.quote
        order = min(quote.line * SECONDS_A_LINE, 0.5)
        if is_echo(error.text):
            return FAILED_AT + 0.01 + order
        is_late = quote.line > self.first_timeout.get(quote.file, quote.line)
        return (FAILED_AT + 7 if is_late and not error.before_waiting else self.long_before) + order

    def _raised(self, error: Error) -> Raised:
        at = self._time_of(error)
        return Raised(error.origin, at, error.text, error.stack, "", 0, error.quote)

    def _drop_survived_errors(self) -> Quote | None:
        attempt, survived = self.attempt, None
        errors = (error for said in (*self.ranks.values(), self.rest) for error in said.errors)
        has_ended = attempt.is_fatal or any(is_echo(error.text) for error in errors)
        for said in (*self.ranks.values(), self.rest):
            for error in list(said.errors):
                later = [work.quote for work in said.works if work.quote.file == error.quote.file]
                waited_later = any(quote.line > error.quote.line + 3 for quote in later)
                ran_on = attempt.last_line - error.quote.line > LINES_THAT_OUTLIVE_AN_ERROR
                is_harmless = not recognize(error.text) and not is_echo(error.text)
                if is_harmless and ran_on and (waited_later or not has_ended):
                    said.errors.remove(error)
                    survived = error.quote
        return survived

    def _adopt_lone_error(self) -> None:
        """One rank is silent, and one traceback before the timeouts has no owner."""
        own = [e for e in self.rest.errors if self._time_of(e) < FAILED_AT]
        if len(own) == len(self.waits.silent) == 1 and own[0].origin is not Origin.LAUNCHER:
            self.rest.errors.remove(own[0])
            said = self.ranks.setdefault(min(self.waits.silent), Said())
            said.errors.append(own[0])
