"""The answer: what kind of fault, whose, on what evidence, and what to do."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ncclwatch.model.calls import Call, SetupCall
from ncclwatch.model.frames import Stack
from ncclwatch.model.groups import Group

Kind = Literal[
    "healthy",
    "slow",
    "straggler",
    "mismatch",
    "deadlock",
    "crash",
    "exited",
    "device",
    "transport",
    "startup",
    "unknown",
]
Confidence = Literal["high", "medium", "low"]
Part = Literal["waiter", "chain", "culprit", "helper", "call", "cause", "failure", "note", "quote"]


@dataclass(frozen=True)
class Finding:
    """One piece of evidence. Ranks that show the same thing share a finding."""

    part: Part
    text: str
    ranks: list[int] = field(default_factory=list)
    stack: Stack = ()
    labels: dict[str, str] = field(default_factory=dict)  # the user's own, at that moment
    call: Call | SetupCall | None = field(default=None, compare=False)  # the one that it tells of


@dataclass(frozen=True)
class Stall:
    """The longest wait behind a verdict."""

    began_at: float
    seconds: float
    timeout: float | None
    ongoing: bool


@dataclass(frozen=True, eq=False)
class Waiting:
    """Ranks that wait alike in one call, and whom for."""

    rows: dict[int, int | None]  # by rank: the call's row in its records; None for a set-up call
    call: Call | SetupCall  # of the rank that has waited longest
    holders: frozenset[int]  # empty when no rank explains the wait
    unseen: frozenset[int]  # members that left no usable evidence
    began_at: float | None  # on the job's timeline; None for a slow job's many short waits
    seconds: float


@dataclass(frozen=True)
class Situation:
    """What the diagnosis has worked out, for the views to draw."""

    clock_offsets: dict[str, float] = field(default_factory=dict)  # ahead of the job's timeline
    waiting: list[Waiting] = field(default_factory=list)  # longest first
    # Added to a rank's sequence numbers, where a late enable() has offset them.
    shifts: dict[tuple[int, Group], int] = field(default_factory=dict)


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    culprits: list[int]  # sorted global ranks; empty when the evidence singles out none
    confidence: Confidence
    summary: str
    evidence: list[Finding] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    stall: Stall | None = None
    proven: bool = False  # ranks are blocked in a way that cannot resolve
    delays: dict[int, float] = field(default_factory=dict)  # seconds of waiting, by who caused it
    path: Path | None = None
    notices: list[str] = field(default_factory=list)
    situation: Situation = field(default_factory=Situation, compare=False)
