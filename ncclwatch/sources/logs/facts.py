"""What one attempt's log has said, before any of it is tied to a rank."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ncclwatch.model.frames import Stack
from ncclwatch.model.groups import WORLD_LABEL
from ncclwatch.model.process import Origin, Quote
from ncclwatch.sources.logs.prefixes import Speaker

MOST_OF_A_SPEAKER, MOST_SPEAKERS = 64, 1 << 18
LONGEST_ERROR = 2000
# Worded so that it counts as an echo.
STUCK_WATCHDOG = "a timeout of NCCL's own watchdog, which was stuck"


class GroupName(NamedTuple):
    name: str
    description: str | None

    @property
    def is_world(self) -> bool:
        return self.name == "0"


WORLD = GroupName("0", WORLD_LABEL)
# torch's own check for mismatches does not say which group it was in.
CHECKED_GROUP = GroupName("checked", "its group")


@dataclass
class Work:
    """A call that timed out, or that torch found to differ from a peer's."""

    quote: Quote
    group_rank: int
    group: GroupName | None
    seq: int | None
    op: str  # torch's own name
    numel_in: int = 0
    numel_out: int = 0
    dtype: str | None = None
    timeout: float | None = None
    seconds: float | None = None
    stack: Stack = ()

    @property
    def identity(self) -> tuple[object, ...]:
        return self.group_rank, self.seq, self.op, self.seconds


class Counters(NamedTuple):
    quote: Quote
    group: GroupName
    group_rank: int
    failed: int | None
    enqueued: int
    completed: int


@dataclass
class Error:
    quote: Quote
    text: str
    stack: Stack = ()
    origin: Origin = Origin.FATAL
    before_waiting: bool = False  # the rank went on to wait in its clean-up
    seconds: float | None = None  # how long it waited, if this is a timeout


class Exit(NamedTuple):
    quote: Quote
    code: int
    is_first: bool  # by the launcher's account


@dataclass
class Said:
    """By, or of, one speaker."""

    works: list[Work] = field(default_factory=list)
    counters: list[Counters] = field(default_factory=list)
    errors: list[Error] = field(default_factory=list)
    exit: Exit | None = None
    host: str = ""
    pid: int = 0

    def absorb(self, other: "Said") -> None:
        for name in ("works", "counters", "errors"):
            setattr(self, name, (getattr(self, name) + getattr(other, name))[:MOST_OF_A_SPEAKER])
        self.exit = self.exit or other.exit
        self.host, self.pid = self.host or other.host, self.pid or other.pid


@dataclass
class Attempt:
    said: dict[Speaker, Said] = field(default_factory=dict)
    first_works: dict[int, Work] = field(default_factory=dict)  # by rank, of what was absorbed
    world_size: int = 0  # at least
    named_absent: dict[int, Quote] = field(default_factory=dict)
    killed_pids: set[tuple[object, int]] = field(default_factory=set)  # by torchrun, or before it
    node_bases: set[int] = field(default_factory=set)  # the first rank of each node seen
    first_ranks: dict[tuple[int, str], int] = field(default_factory=dict)  # by group size and host
    warnings: list[Error] = field(default_factory=list)  # known errors that end no rank
    launcher_blames: int | None = None
    has_node_launcher: bool = False  # so a scheduler's task is a node, not a rank
    is_folded: bool = False  # Ray has hidden lines that looked alike
    is_recognized: bool = False
    failed_at: Quote | None = None
    lost_store_at: Quote | None = None
    is_fatal: bool = False
    is_over: bool = False
    was_cancelled: bool = False
    last_line: int = 0

    def of(self, speaker: Speaker) -> Said:
        if speaker not in self.said and len(self.said) >= MOST_SPEAKERS:
            return Said()
        return self.said.setdefault(speaker, Said())

    @property
    def bases(self) -> set[int]:
        """The first rank of each node in the log. None are known if it is empty."""
        world = max((size for size, _ in self.first_ranks), default=0)
        return self.node_bases or {r for (size, _), r in self.first_ranks.items() if size == world}

    @property
    def ranks(self) -> set[int]:
        return {speaker.rank for speaker in self.said if speaker.rank is not None}

    def blame(self, rank: int | None) -> None:
        """The first rank that a launcher names as the cause stands."""
        if self.launcher_blames is None:
            self.launcher_blames = rank

    def contradiction_with(self, other: "Attempt") -> Quote | None:
        """A rank's first timeout here, if the other gives it another one."""
        for speaker, said in other.said.items():
            ours = self.first_works.get(speaker.rank) if speaker.rank is not None else None
            if ours and said.works and ours.seconds != said.works[0].seconds:
                return ours.quote
        return None

    def absorb(self, other: "Attempt") -> None:
        """Take in the same attempt's output on another node, or in another file."""
        for speaker, said in other.said.items():
            self.of(speaker).absorb(said)
            if speaker.rank is not None and said.works:
                self.first_works.setdefault(speaker.rank, said.works[0])
        self.world_size = max(self.world_size, other.world_size)
        self.last_line = other.last_line
        self.warnings = (self.warnings + other.warnings)[:MOST_OF_A_SPEAKER]
        self.failed_at = self.failed_at or other.failed_at
        self.lost_store_at = self.lost_store_at or other.lost_store_at
        self.blame(other.launcher_blames)
        for name in ("named_absent", "killed_pids", "node_bases", "first_ranks"):
            getattr(self, name).update(getattr(other, name))
        # A flag holds for the whole if it does for either part.
        for name in (name for name, value in vars(other).items() if value is True):
            setattr(self, name, True)
