"""The evidence about one run of a job, whatever its source."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ncclwatch.model.calls import Call, SetupCall
from ncclwatch.model.columns import FIELDS, Columns
from ncclwatch.model.frames import Stack
from ncclwatch.model.groups import Group, Membership
from ncclwatch.model.ops import DTYPES, NO_PEER, OPS, REDUCE_OPS, Role, State
from ncclwatch.model.process import Ending, Quote, Raised, Sample
from ncclwatch.model.thresholds import DEFAULT_STALL_SECONDS

NS = 1e9
# More than a thread that merely polls.
BUSY_WAKEUPS = 150
Source = Literal["trace", "dump", "log", "stacks"]
Labels = dict[str, str]
Splits = tuple[tuple[int, ...], tuple[int, ...]]


@dataclass(eq=False, repr=False)
class Rank:
    """One process. `records` and `calls` hold the same as `columns`, as a table and spelled out."""

    rank: int
    host: str
    pid: int
    started_at: float
    observed_at: float  # when this evidence was read off the process
    heartbeat_at: float  # when the process last ran Python code of ours
    device_read_at: float  # when the progress of queued work was last read
    columns: Columns  # its calls, oldest first
    memberships: Mapping[int, Membership]  # by the records' `group`
    stacks: Mapping[int, Stack] = field(default_factory=dict)
    splits: Mapping[int, Splits] = field(default_factory=dict)
    threads: Mapping[int, str] = field(default_factory=dict)
    errors: Mapping[int, str] = field(default_factory=dict)  # by the records' `index`
    setup_calls: list[SetupCall] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    raised: list[Raised] = field(default_factory=list)  # oldest first
    # When the labels changed, and to what. A gap in the numbers is a change that was forgotten.
    label_changes: Mapping[int, tuple[float, Labels]] = field(default_factory=dict)
    ending: Ending | None = None
    stopped: bool = False  # by SIGSTOP or a debugger, at `observed_at`
    recording_ended: str | None = None  # why, if the process ran on unrecorded
    damaged_records: int = 0
    stall_seconds: float = DEFAULT_STALL_SECONDS
    source: Source = "trace"
    is_placed: bool = True  # False if the evidence says nothing of how far it had come
    may_wait_unseen: bool = False  # it may be in a call that its source does not show
    quotes: list[Quote] = field(default_factory=list)  # the most telling first

    @property
    def was_seen_running(self) -> bool:
        """Logs and dumps tell only of the past."""
        return self.source in ("trace", "stacks")

    @property
    def has_history(self) -> bool:
        """Whether the evidence holds its earlier calls, each with its time."""
        return self.source in ("trace", "dump")

    @property
    def has_durations(self) -> bool:
        """Whether the evidence says how long it waited."""
        return self.source in ("trace", "log")

    @property
    def has_measured_times(self) -> bool:
        """Whether all of its times were read off its host's clock, and none is made up."""
        return self.source == "trace"

    @property
    def is_live(self) -> bool:
        return self.ending is None and self.was_seen_running

    @property
    def whereabouts(self) -> str:
        known = filter(None, (self.host, self.pid and f"pid {self.pid}"))
        return f" ({text})" if (text := ", ".join(map(str, known))) else ""

    @property
    def standing_stack(self) -> Stack:
        """Its main thread's, if that is the same in every sample, and it is in no loop."""
        stacks = {sample.main_stack for sample in self.samples if sample.threads}
        stack = stacks.pop() if len(stacks) == 1 else ()
        wakeups = [sample.wakeups_per_second for sample in self.samples]
        waits = (t.kernel_wait for s in self.samples for t in s.threads if t.stack == stack)
        # On a futex in torch, it wakes only when a call is over, however starved the job is.
        in_torch = bool(stack) and stack[-1].library == "torch" and "futex" in "".join(waits)
        has_woken = in_torch and sum(map(bool, wakeups)) > 1
        return () if has_woken or min(wakeups, default=0) > BUSY_WAKEUPS else stack

    @property
    def records(self) -> NDArray[np.void]:
        return self.columns.table()

    @property
    def calls(self) -> list[Call]:
        return [self.call(row) for row in range(len(self.columns))]

    @property
    def calls_issued(self) -> int:
        """Including those that the ring no longer holds."""
        return int(self.columns["index"][-1]) if len(self.columns) else 0

    @property
    def last_call_at(self) -> float:
        """When a call last began or ended; 0 if it has made none."""
        times = (self.columns[name].max(initial=0) for name in ("issued_ns", "finished_ns"))
        return float(max(times) / NS)

    def labels_at(self, at: float) -> Labels:
        numbers = sorted(self.label_changes)
        place = bisect_right(numbers, at, key=lambda number: self.label_changes[number][0])
        if not place or (place < len(numbers) and numbers[place] != numbers[place - 1] + 1):
            return {}
        return self.label_changes[numbers[place - 1]][1]

    def call(self, row: int) -> Call:
        record = {name: self.columns[name].item(row) for name in FIELDS}
        op = OPS[record["op"]]
        membership = self.memberships.get(record["group"])
        input_splits, output_splits = self.splits.get(record["splits"], (None, None))
        return Call(
            rank=self.rank,
            op=op.name,
            group=membership.group if membership else None,
            # Only traces count sends and receives for each peer.
            seq=record["seq"] if op.role is Role.COLLECTIVE or self.source == "trace" else 0,
            numel_in=record["numel_in"],
            numel_out=record["numel_out"],
            dtype=DTYPES[record["dtype"]],
            peer=None if record["peer"] == NO_PEER else record["peer"],
            tag=None if op.role is Role.COLLECTIVE else record["tag"],
            reduce_op=REDUCE_OPS[record["reduce_op"]],
            input_splits=input_splits,
            output_splits=output_splits,
            thread=self.threads.get(record["thread"], str(record["thread"])),
            stack=self.stacks.get(record["stack"], ()),
            state=State(record["state"]),
            issued_at=record["issued_ns"] / NS,
            finished_at=record["finished_ns"] / NS or None,
            error=self.errors.get(record["index"]),
        )

    def __repr__(self) -> str:
        return f"<Rank {self.rank}: {self.host}, pid {self.pid}, {len(self.columns)} calls>"


@dataclass(frozen=True)
class PastStall:
    """A stall that the sidecar saw resolve."""

    began_at: float
    seconds: float
    waited_for: tuple[int, ...]
    place: str | None


@dataclass(eq=False, repr=False)
class Job:
    world_size: int
    ranks: dict[int, Rank]  # by global rank; a rank that left no trace is absent
    path: Path | None = None
    past_stalls: list[PastStall] = field(default_factory=list)  # the longest and the latest
    past_stall_count: int = 0
    notices: list[str] = field(default_factory=list)  # about the evidence itself
    # Only logs have these.
    unowned: list[Raised] = field(default_factory=list)  # errors that no line ties to a rank
    quotes: list[Quote] = field(default_factory=list)
    launcher_blames: int | None = None
    has_failed: bool = False

    @property
    def groups(self) -> list[Group]:
        memberships = (m for rank in self.ranks.values() for m in rank.memberships.values())
        return list(dict.fromkeys(membership.group for membership in memberships))

    @property
    def missing_ranks(self) -> list[int]:
        return [rank for rank in range(self.world_size) if rank not in self.ranks]

    def __repr__(self) -> str:
        return f"<Job at {self.path}: traces of {len(self.ranks)} of {self.world_size} ranks>"
