"""Decide what to print, so that each fault is told once and a routine stall not at all."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from ncclwatch.model.frames import Stack, own_frames, telling_frame
from ncclwatch.model.job import PastStall
from ncclwatch.model.verdict import Stall, Verdict
from ncclwatch.model.wording import duration
from ncclwatch.sidecar.schedule import Spell
from ncclwatch.views.terminal import FULL_REPORT, render

ROUTINE_MARGIN = 1.5
LATEST_SHARE_OF_TIMEOUT = 0.75
PLACES_REMEMBERED = 256
LASTING_KINDS = ("slow", "mismatch")
Answer = tuple[str, tuple[int, ...]]
SAYS_NOTHING: Answer = ("unknown", ())


@dataclass
class Episode:
    verdict: Verdict
    stall: Stall
    noticed_at: float
    told: bool = False
    suspects: set[int] = field(default_factory=set)  # every culprit so far
    job_wide_culprits: tuple[int, ...] = ()


class Routine:
    """The longest stall that has resolved at each place."""

    def __init__(self) -> None:
        self.longest: dict[Hashable, float] = {}

    def add(self, place: Hashable, seconds: float) -> None:
        self.longest[place] = max(seconds, self.longest.pop(place, 0.0))
        if len(self.longest) > PLACES_REMEMBERED:
            del self.longest[next(iter(self.longest))]

    def due_at(self, place: Hashable, stall: Stall | Spell) -> float:
        """When a stall there stops being routine."""
        usual = ROUTINE_MARGIN * self.longest.get(place, 0.0)
        return stall.began_at + min(usual, LATEST_SHARE_OF_TIMEOUT * (stall.timeout or math.inf))


class Announcer:
    def __init__(self) -> None:
        self.episode: Episode | None = None
        self.routine = Routine()
        self.told: set[Answer] = set()  # the answers since the last stall that resolved

    def has_told(self, verdict: Verdict) -> bool:
        return _answer(verdict) in self.told

    def settled(self, verdict: Verdict) -> str | None:
        if self.has_told(verdict):
            return None
        self.told.add(_answer(verdict))
        return render(verdict, FULL_REPORT)

    def is_new(self, kind: str, culprits: tuple[int, ...]) -> bool:
        """Of a job-wide verdict, which from now on counts as told."""
        was_told = (kind, culprits) in self.told
        self.told |= {(kind, culprits), SAYS_NOTHING}
        if self.episode:
            self.episode.told = True
            self.episode.job_wide_culprits = culprits
        return not was_told

    def forget(self) -> None:
        self.told = {answer for answer in self.told if answer[0] in LASTING_KINDS}

    def is_same_stall(self, stall: Stall | None) -> bool:
        return bool(self.episode and stall and stall.began_at < self.episode.noticed_at)

    def is_news(self, culprits: list[int]) -> bool:
        """Whether the stall has passed to ranks that were never suspected."""
        return bool(self.episode and culprits and self.episode.suspects.isdisjoint(culprits))

    def due_at(self) -> float | None:
        """When a stall that has been passed over in silence stops being routine."""
        if self.episode is None or self.episode.told:
            return None
        return self.routine.due_at(_place(self.episode.verdict), self.episode.stall)

    def stalled(self, verdict: Verdict, stall: Stall, now: float) -> str | None:
        episode = self.episode = self.episode or Episode(verdict, stall, now)
        episode.verdict = verdict
        episode.suspects.update(verdict.culprits)
        if now < (self.due_at() or now):
            return None
        if not episode.told and verdict.kind == "mismatch" and not verdict.proven:
            self.told.discard(_answer(verdict))  # the job ran on past it, and hangs now
        episode.told = True
        return self.settled(verdict)

    def resolved(self, now: float) -> tuple[PastStall, str | None]:
        episode, self.episode = self.episode, None
        assert episode is not None
        verdict, seconds = episode.verdict, now - episode.stall.began_at
        self.forget()
        self.routine.add(_place(verdict), seconds)

        frame = telling_frame(_stack_of(verdict, "culprit"))
        place = f"{frame.place} {frame.function}" if frame else None
        culprits = episode.job_wide_culprits or tuple(verdict.culprits)
        past = PastStall(episode.stall.began_at, seconds, culprits, place)
        if not episode.told:
            return past, None
        return past, (
            f"ncclwatch: the stall resolved after {duration(seconds)}. Another one at this place"
            " will be reported only if it lasts much longer."
        )


def _answer(verdict: Verdict) -> Answer:
    # A rank at the edge of being slow would otherwise be told of again and again.
    return verdict.kind, () if verdict.kind == "slow" else tuple(verdict.culprits)


def _stack_of(verdict: Verdict, part: str) -> Stack:
    return next((finding.stack for finding in verdict.evidence if finding.part == part), ())


def _place(verdict: Verdict) -> Hashable:
    """Where the culprit's path leaves that of the waiters. What lies deeper varies by sample."""
    waiter, culprit = _stack_of(verdict, "waiter"), _stack_of(verdict, "culprit")
    # A call's stack may lack the outer frames that a sample has.
    functions = [frame[:2] for frame in culprit]
    culprit = (
        culprit[functions.index(waiter[0][:2]) :]
        if waiter and waiter[0][:2] in functions
        else culprit
    )
    pairs = enumerate(zip(waiter, culprit, strict=False))
    fork = next((depth for depth, (one, other) in pairs if one != other), len(waiter))
    branch = [(frame.file, frame.function) for frame in culprit[fork : fork + 2]]
    return verdict.kind, own_frames(waiter)[-1:], tuple(branch)
