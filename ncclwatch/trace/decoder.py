"""From snapshots to the model."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from operator import itemgetter
from typing import Any, TypeVar

from ncclwatch.model.calls import SetupCall
from ncclwatch.model.columns import TIMES, ColumnPool
from ncclwatch.model.errors import DamagedTraceError
from ncclwatch.model.frames import Frame, Stack, library_of
from ncclwatch.model.groups import LARGEST_WORLD, Group, Membership, Progress
from ncclwatch.model.job import NS, PastStall, Rank
from ncclwatch.model.process import (
    STOPPED_STATES,
    ChildSample,
    Ending,
    Origin,
    Raised,
    Sample,
    ThreadSample,
)
from ncclwatch.trace.members import from_runs
from ncclwatch.trace.notes import Note, decode
from ncclwatch.trace.slots import read_slots
from ncclwatch.trace.snapshot import Snapshot

T = TypeVar("T")
OUR_HOOKS = "/ncclwatch/capture/"
MOMENT_SECONDS = 0.01


@contextmanager
def expecting_valid_notes() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, zlib.error) as error:
        raise DamagedTraceError(f"holds a malformed note ({error!r})") from error


class LazyNotes(Mapping[int, T]):
    """A ring holds thousands of stacks and splits, and a diagnosis reads only a few."""

    def __init__(self, payloads: dict[int, bytes], build: Callable[[Any], T]) -> None:
        self.payloads, self.build = payloads, build
        self.built: dict[int, T] = {}

    def __getitem__(self, note_id: int) -> T:
        if note_id not in self.built:
            payload = self.payloads[note_id]
            with expecting_valid_notes():
                self.built[note_id] = self.build(decode(payload))
        return self.built[note_id]

    def __iter__(self) -> Iterator[int]:
        return iter(self.payloads)

    def __len__(self) -> int:
        return len(self.payloads)


class Decoder:
    """Decodes the snapshots of one run, whose ranks then share their groups and member lists."""

    def __init__(self) -> None:
        self.groups: dict[tuple[Any, ...], Group] = {}
        self.member_lists: dict[str, tuple[int, ...]] = {}
        self.world_size = 0
        self.run: str | None = None  # of the rank that was decoded last
        self.pool = ColumnPool()
        self.stack_builder = cache(StackBuilder)
        self.membership = cache(lambda payload: self._membership(decode(payload)))

    def rank(self, snapshot: Snapshot) -> Rank:
        with expecting_valid_notes():
            return self._rank(snapshot)

    def _rank(self, snapshot: Snapshot) -> Rank:
        process = snapshot.note(Note.PROCESS)
        if process["world_size"] > LARGEST_WORLD:
            raise DamagedTraceError(f"is from a job over the limit of {LARGEST_WORLD:,} ranks")
        self.world_size = max(self.world_size, process["world_size"])
        stack, notes = self.stack_builder(process["script"]), snapshot.by_kind()
        self.run = process["run"]
        kept = map(bytes.fromhex, _values(notes[Note.KEPT_SLOT]))
        raised = (_raised(note, stack) for note in _values(notes[Note.RAISED]))
        fields, damaged = read_slots(snapshot.slots + b"".join(kept))
        records = self.pool.columns(fields)
        heartbeat_at = max(snapshot.pulse.heartbeat_ns, snapshot.started_ns) / NS
        observation = snapshot.note(Note.OBSERVATION) or {"at": heartbeat_at, "state": "S"}
        samples = [_sample(note, stack) for note in _values(notes[Note.SAMPLE])]
        if own := snapshot.note(Note.OWN_STACKS):
            samples.append(_sample(own, stack))
        samples.sort(key=lambda sample: sample.at)
        unwitnessed_death_at = None
        if not observation["state"]:
            active_at = (int(records[name].max(initial=0)) / NS for name in TIMES)
            last_seen = max(heartbeat_at, *active_at, *(sample.at for sample in samples))
            unwitnessed_death_at = last_seen + MOMENT_SECONDS
        return Rank(
            rank=int(process["rank"]),
            host=process["host"],
            pid=process["pid"],
            started_at=snapshot.started_ns / NS,
            observed_at=observation["at"],
            heartbeat_at=heartbeat_at,
            device_read_at=snapshot.pulse.device_read_ns / NS,
            columns=records,
            memberships={
                group_id: self.membership(payload)
                for group_id, payload in notes[Note.GROUP].items()
            },
            stacks=stack.table(notes[Note.STACK]),
            splits=LazyNotes(notes[Note.SPLITS], lambda n: (tuple(n[0]), tuple(n[1]))),
            threads=LazyNotes(notes[Note.THREAD], str),
            errors=LazyNotes(notes[Note.ERROR], str),
            setup_calls=[self._setup(note, stack) for note in _values(notes[Note.SETUP])],
            samples=samples,
            raised=sorted(raised, key=lambda error: error.at),
            label_changes=LazyNotes(notes[Note.LABELS], itemgetter("at", "labels")),
            ending=_ending(snapshot, stack, unwitnessed_death_at),
            stopped=observation["state"] in STOPPED_STATES,
            recording_ended=snapshot.note(Note.RECORDING_END),
            damaged_records=damaged,
            stall_seconds=process["stall_seconds"],
            source="stacks" if process.get("attached") else "trace",
        )

    def _members(self, runs: Any) -> tuple[int, ...]:
        key = repr(runs)
        if key not in self.member_lists:
            self.member_lists[key] = from_runs(runs)
        return self.member_lists[key]

    def _membership(self, note: Any) -> Membership:
        members = self._members(note["members"])
        key = (note["generation"], note["incarnation"], note["name"], note["backend"], id(members))
        if key not in self.groups:
            self.groups[key] = Group(note["name"], note["description"], note["backend"], members)
        return Membership(
            group=self.groups[key],
            timeout=note["timeout"],
            progress=Progress(note["progress"]),
            first_seq=note["first_seq"],
            exact_collectives=note["exact_collectives"],
            exact_sends=note["exact_sends"],
            destroyed_at=note["destroyed_at"],
            has_graphs=note.get("has_graphs", False),
        )

    def _setup(self, note: Any, stack: "StackBuilder") -> SetupCall:
        decoded = {"members": self._members(note["members"]), "stack": stack(note["stack"])}
        return SetupCall(**note | decoded)


class StackBuilder:
    def __init__(self, script: str | None) -> None:
        # The script is the user's own code wherever it is installed, unless it is our launcher.
        self.script = None if script and library_of(script) == "ncclwatch" else script
        self.frame, self.stack = cache(self._frame), cache(self._stack)
        self.tables: dict[frozenset[tuple[int, bytes]], LazyNotes[Stack]] = {}

    def __call__(self, frames: Any) -> Stack:
        return self.stack(tuple(map(tuple, frames)))

    def table(self, payloads: dict[int, bytes]) -> LazyNotes[Stack]:
        """One for all the ranks that have the same call sites."""
        return self.tables.setdefault(frozenset(payloads.items()), LazyNotes(payloads, self))

    def _stack(self, frames: tuple[tuple[str, str, int], ...]) -> Stack:
        return tuple(self.frame(*frame) for frame in frames if OUR_HOOKS not in frame[0])

    def _frame(self, file: str, function: str, line: int) -> Frame:
        return Frame(file, function, line, None if file == self.script else library_of(file))


def past_stalls(snapshot: Snapshot) -> tuple[int, list[PastStall]]:
    with expecting_valid_notes():
        note = snapshot.note(Note.PAST_STALLS) or {"count": 0, "stalls": []}
        return note["count"], [
            PastStall(**stall | {"waited_for": from_runs(stall["waited_for"])})
            for stall in note["stalls"]
        ]


def _values(payloads: dict[int, bytes]) -> list[Any]:
    return [decode(payload) for _, payload in sorted(payloads.items())]


def _sample(note: Any, stack: StackBuilder) -> Sample:
    threads = tuple(ThreadSample(**t | {"stack": stack(t["stack"])}) for t in note["threads"])
    children = tuple(
        ChildSample(**child | {"stack": stack(child["stack"])})
        for child in note.get("children", ())
    )
    return Sample(**note | {"threads": threads, "children": children})


def _raised(note: Any, stack: StackBuilder) -> Raised:
    return Raised(**note | {"origin": Origin(note["origin"]), "stack": stack(note["stack"])})


def _ending(snapshot: Snapshot, stack: StackBuilder, dead_since: float | None) -> Ending | None:
    script = snapshot.note(Note.SCRIPT_END) or {}
    death = snapshot.note(Note.DEATH) or {}
    fatal = snapshot.note(Note.FATAL_SIGNAL) or {}
    if not script and not death and dead_since is None:
        return None
    return Ending(
        script_ended_at=script.get("at"),
        exception=script.get("exception"),
        stack=stack(script.get("stack") or fatal.get("stack", ())),
        died_at=death.get("at", dead_since),
        exit_code=-fatal["signal"] if fatal else death.get("exit_code"),
        witnessed=bool(death),
    )
