"""The answer: what kind of fault, whose, on what evidence, and what to do."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ncclwatch.model.frames import Stack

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


@dataclass(frozen=True)
class Stall:
    """The longest wait behind a verdict."""

    began_at: float
    seconds: float
    timeout: float | None
    ongoing: bool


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
