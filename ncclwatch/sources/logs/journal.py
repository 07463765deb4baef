"""One file may hold several attempts, or one attempt's nodes one after another."""

import re

from ncclwatch.model.process import Quote
from ncclwatch.sources.logs.facts import MOST_OF_A_SPEAKER, Attempt, Error, Exit, Work
from ncclwatch.sources.logs.lines import Line
from ncclwatch.sources.logs.prefixes import Speaker

HEADER = re.compile(r"^\s*\[?[EWF]\d{0,4} [\d:. ]{0,40}[\w./-]{1,200}:\d+\] ")
ENDED_FROM_OUTSIDE = re.compile(r"killed\s*by\s*signal:\s*(Terminated|Interrupt|Hangup)")
LONGEST_QUOTE, MOST_UNLABELLED = 300, 4096


class Journal:
    """Takes the facts of one file as they come, and keeps the newest attempt."""

    def __init__(self, name: str) -> None:
        self.name, self.now = name, Attempt()
        self.before: Attempt | None = None
        self.earlier_failure: Quote | None = None
        self.was_started = self.root_cause_follows = False
        self.table_rank: int | None = None
        self.table_host = ""

    def quote(self, line: Line, start: int = 0, exactly: bool = False) -> Quote:
        start = start if start > LONGEST_QUOTE // 3 or exactly else 0
        number = line.number + sum(seam <= start for seam in line.seams)
        return Quote(self.name, number, HEADER.sub("", line.text[start:][:LONGEST_QUOTE]).strip())

    def started(self, by_launcher: bool = False) -> None:
        if self.now.is_fatal or (by_launcher and self.now.failed_at):
            self._turn_page()
            self.was_started = True

    def add_work(self, speaker: Speaker, work: Work) -> None:
        speakers = {speaker, Speaker(work.group_rank)} & self.now.said.keys()
        if any(work.identity == known.identity for s in speakers for known in self.now.of(s).works):
            return  # torch repeats it on the way down
        self._failed(work.quote, is_fatal=True)
        works = self.now.of(speaker).works
        # With no prefix, the lines of every rank have one speaker.
        if len(works) < (MOST_UNLABELLED if speaker.rank is None else MOST_OF_A_SPEAKER):
            works.append(work)

    def add_error(self, speaker: Speaker, error: Error, may_be_new: bool = True) -> None:
        if self.now.was_cancelled or ENDED_FROM_OUTSIDE.search(error.text):
            self.ended(error.quote)  # what a cancelled job raises says nothing
            return
        self._failed(error.quote, is_fatal=False, may_be_new=may_be_new)
        errors = self.now.of(speaker).errors
        # The latest stay, since a job that went on has got over the others.
        errors[:] = [*errors[1 - MOST_OF_A_SPEAKER :], error]

    def add_exit(self, speaker: Speaker, exit: Exit) -> None:
        self.ended(exit.quote)
        if self.now.was_cancelled:
            return
        said = self.now.of(speaker)
        said.exit = exit if exit.is_first or said.exit is None else said.exit

    def ended(self, quote: Quote, more_follows: bool = False) -> None:
        """Unless more follows, the next failure may be that of another attempt."""
        self._failed(quote, is_fatal=True, may_be_new=False)
        self.now.is_over |= not more_follows

    def newest(self) -> Attempt:
        self._turn_page()
        assert self.before is not None
        return self.before

    def _failed(self, quote: Quote, is_fatal: bool, may_be_new: bool = True) -> None:
        if self.now.is_over and may_be_new:
            self._turn_page()
        self.now.failed_at = self.now.failed_at or quote
        self.now.is_fatal |= is_fatal
        self.now.is_recognized = True

    def _turn_page(self) -> None:
        if self.before and self._goes_on(self.before):
            self.before.absorb(self.now)
        else:
            self.earlier_failure = (self.before and self.before.failed_at) or self.earlier_failure
            self.before = self.now
        self.now, self.was_started = Attempt(), False

    def _goes_on(self, before: Attempt) -> bool:
        """One node's report of its end is often followed by the errors of the other nodes."""
        if self.was_started:
            ours, theirs = (one.ranks | _failed_ranks(one) for one in (self.now, before))
            return bool(ours and theirs) and ours.isdisjoint(theirs)
        ours, theirs = _failed_ranks(self.now), _failed_ranks(before)
        raised = (any(said.errors for said in one.said.values()) for one in (before, self.now))
        return ours.isdisjoint(theirs) and bool(ours or not all(raised))


def _failed_ranks(attempt: Attempt) -> set[int]:
    ranks: set[int] = set()
    for speaker, said in attempt.said.items():
        if speaker.rank is None:
            ranks.update(work.group_rank for work in said.works)
        elif said.works or said.errors or said.exit:
            ranks.add(speaker.rank)
    return ranks
