"""One file may hold several attempts, or one attempt's nodes one after another."""

import re

from ncclwatch.model.process import Quote
from ncclwatch.sources.logs.facts import MOST_OF_A_SPEAKER, Attempt, Error, Exit, Work
from ncclwatch.sources.logs.lines import Line
from ncclwatch.sources.logs.prefixes import Speaker

HEADER = re.compile(r"^\s*\[?[EWF]\d{0,4} [\d:. ]{0,40}[\w./-]{1,200}:\d+\] ")
LONGEST_QUOTE = 300


class Journal:
    """Takes the facts of one file as they come, and keeps the newest attempt."""

    def __init__(self, name: str) -> None:
        self.name, self.now = name, Attempt()
        self.before: Attempt | None = None
        self.earlier_failure: Quote | None = None
        self.root_cause_follows = False
        self.table_rank: int | None = None
        self.table_host = ""

    def quote(self, line: Line, start: int = 0, exactly: bool = False) -> Quote:
        start = start if start > LONGEST_QUOTE // 3 or exactly else 0
        number = line.number + sum(seam <= start for seam in line.seams)
        return Quote(self.name, number, HEADER.sub("", line.text[start:][:LONGEST_QUOTE]).strip())

    def started(self, by_launcher: bool = False) -> None:
        if self.now.is_fatal or (by_launcher and self.now.failed_at):
            self._turn_page()

    def add_work(self, speaker: Speaker, work: Work) -> None:
        identity = (work.group_rank, work.seq, work.op, work.seconds)
        known = (
            self.now.of(one).works
            for one in {speaker, Speaker(work.group_rank)} & self.now.said.keys()
        )
        if any(
            (w.group_rank, w.seq, w.op, w.seconds) == identity for works in known for w in works
        ):
            return  # torch repeats it on the way down
        self._failed(work.quote, is_fatal=True)
        if len(works := self.now.of(speaker).works) < MOST_OF_A_SPEAKER * (
            1 if speaker.rank else 64
        ):
            works.append(work)

    def add_error(self, speaker: Speaker, error: Error, may_be_new: bool = True) -> None:
        self._failed(error.quote, is_fatal=False, may_be_new=may_be_new)
        errors = self.now.of(speaker).errors
        # The latest stay, since a job that went on has got over the others.
        errors[:] = [*errors[1 - MOST_OF_A_SPEAKER :], error]

    def add_exit(self, speaker: Speaker, exit: Exit) -> None:
        self.ended(exit.quote)
        said = self.now.of(speaker)
        said.exit = exit if exit.is_first or said.exit is None else said.exit

    def ended(self, quote: Quote) -> None:
        self._failed(quote, is_fatal=True, may_be_new=False)
        self.now.is_over = True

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
        before, now = self.before, self.now
        if before and _ranks(before) and _ranks(now) and not _ranks(before) & _ranks(now):
            before.absorb(now)
        else:
            self.earlier_failure = (before and before.failed_at) or self.earlier_failure
            self.before = now
        self.now = Attempt()


def _ranks(attempt: Attempt) -> set[int]:
    works = (
        w for speaker, said in attempt.said.items() if speaker.rank is None for w in said.works
    )
    return attempt.ranks | {work.group_rank for work in works}
