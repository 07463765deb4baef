"""One rank's dump, in one shape whatever its schema. Every field of a dump is optional."""

import math
import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import repeat
from operator import eq, itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncclwatch.model.errors import EvidenceError
from ncclwatch.model.frames import Stack, frame_at
from ncclwatch.model.groups import LARGEST_WORLD
from ncclwatch.model.lanes import Rows
from ncclwatch.model.ops import NO_PEER, OP_CODES, Op, op_named
from ncclwatch.sources.sketch import dtype_code

NAME = re.compile(r"(?:(\w+):)?(\w*)(?: (\d{1,7})(?:->|<-)(\d{1,7}))?")
LARGEST_NUMBER = 1 << 62
LINE = itemgetter("line")
ENTRY = np.dtype(
    [
        *((name, "i8") for name in ("record_id", "seq", "p2p_seq", "created_ns")),
        *((name, "i8") for name in ("numel_in", "numel_out")),
        # The peer is a place in the group, and the group and the stack are places in their lists.
        *((name, "i4") for name in ("peer", "group", "stack")),
        *((name, "u1") for name in ("op", "dtype", "overlap")),
        *((name, "?") for name in ("is_gloo", "closes_batch", "is_over")),
    ]
)
# The fields that every call from one place has alike.
SHAPE = ("profiling_name", "process_group", "pg_id", "input_sizes", "output_sizes", "input_dtypes")
Entries = NDArray[np.void]
Raw = dict[str, Any]
Sites = dict[tuple[int, ...], tuple[object, Stack]]


class Status(NamedTuple):
    enqueued: int
    completed: int


@dataclass
class Dump:
    entries: Entries = field(default_factory=lambda: np.zeros(0, ENTRY))
    groups: list[str] = field(default_factory=list)
    stacks: list[Stack] = field(default_factory=list)
    backends: dict[str, str] = field(default_factory=dict)
    members: dict[str, tuple[int, ...]] = field(default_factory=dict)
    descriptions: dict[str, str] = field(default_factory=dict)
    timeouts: dict[str, float] = field(default_factory=dict)
    statuses: dict[int, Status] = field(default_factory=dict)  # by the process's own group id
    status_ids: dict[str, int] = field(default_factory=dict)
    hides_transfers: bool = False  # Gloo counts them, and records none
    has_one_counter: bool = False  # before torch 2.4, sends and receives advance it too

    @property
    def times(self) -> bytes:
        return self.entries["created_ns"].tobytes()

    def rows_by_group(self) -> dict[str, Rows]:
        found = {
            name: np.flatnonzero(self.entries["group"] == n) for n, name in enumerate(self.groups)
        }
        return {name: rows for name, rows in found.items() if len(rows)}


def read_dump(data: dict[str, Any], stacks: Sites) -> Dump:
    """`stacks` is shared by all ranks, so that each distinct stack is built once."""
    dump = Dump()
    try:
        for name, config in (data.get("pg_config") or {}).items():
            if name != "":  # all that Gloo leaves, with wrong ranks
                dump.members[str(name)] = _ranks(str(config.get("ranks", "")))
                dump.descriptions[str(name)] = _text(config.get("desc"))
        for key, status in (data.get("pg_status") or {}).items():
            counts = (status.get(f"last_{n}_collective", 0) for n in ("enqueued", "completed"))
            dump.statuses[int(key)] = Status(*map(_number, counts))
        if raw := data.get("entries"):
            dump.entries = _entries(raw, dump, stacks)
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError):
        raise EvidenceError("has a field of the wrong kind; copy it again") from None
    return dump


def _entries(raw: list[Raw], dump: Dump, stacks: Sites) -> Entries:
    firsts, kinds = _kinds(raw)
    entries = np.array([_entry(one, dump, stacks) for one in firsts], ENTRY).take(kinds)
    seq = "seq_id" if dump.has_one_counter else "collective_seq_id"
    names = ("record_id", seq, "p2p_seq_id", "time_created_ns", "op_id", "retired", "state")
    *numbers, retired, states = zip(*_fields(raw, names), strict=True)
    *columns, op_ids = map(_numbers, numbers)
    for name, column in zip(("record_id", "seq", "p2p_seq", "created_ns"), columns, strict=True):
        entries[name] = column
    if "record_id" not in raw[0]:
        entries["record_id"] = range(len(raw))
    entries["is_over"] = np.frombuffer(bytes(map(eq, states, repeat("completed"))), bool)
    if (is_gloo := entries["is_gloo"]).any():
        # Gloo never changes the state, and retires a call that timed out too.
        entries["is_over"][is_gloo] = np.frombuffer(bytes(map(bool, retired)), bool)[is_gloo]
        dump.hides_transfers = bool((op_ids > entries["seq"])[is_gloo].any())
    return entries.take(np.argsort(entries["record_id"], kind="stable"))


def _fields(raw: list[Raw], names: tuple[str, ...]) -> list[tuple[Any, ...]]:
    try:
        return list(map(itemgetter(*names), raw))
    except KeyError:
        return [tuple(map(one.get, names)) for one in raw]


def _kinds(raw: list[Raw]) -> tuple[list[Raw], list[int]]:
    """The first entry of each kind, and every entry's kind.

    A job repeats itself, so the kind that followed last time is the first guess, and a comparison
    is much cheaper than a hash.
    """
    firsts: list[Raw] = []
    shapes: list[object] = [None]
    followers, kinds, kind = [0], [], 0
    known: dict[object, int] = {}
    for one, shape in zip(raw, _fields(raw, (*SHAPE, "frames")), strict=True):
        previous, kind = kind, followers[kind]
        if shape != shapes[kind]:
            key = repr(shape[:-1]), *map(LINE, shape[-1] or ())
            if shape != shapes[kind := known.get(key, 0)]:
                kind = known[key] = len(shapes)
                firsts.append(one)
                shapes.append(shape)
                followers.append(0)
            followers[previous] = kind
        kinds.append(kind - 1)
    return firsts, kinds


def _entry(raw: Raw, dump: Dump, stacks: Sites) -> tuple[object, ...]:
    """As a row of `ENTRY`, with only what its kind tells."""
    get = raw.get
    sizes = get("input_sizes")
    backend, op, peer, is_coalesced = _parse_name(get("profiling_name", ""))
    group, description = get("process_group") or (get("pg_id", 0), "")
    group = str(group) if isinstance(group, int) else _text(group)
    if group not in dump.timeouts:
        dump.groups.append(group)
        dump.timeouts[group] = _number(get("timeout_ms")) / 1000
        dump.descriptions[group] = _text(description) or dump.descriptions.get(group, "")
        dump.status_ids[group] = _number(get("pg_id"))
        dump.has_one_counter |= "seq_id" in raw
    dump.backends[group] = backend
    dump.stacks.append(_stack(get("frames") or [], stacks))
    closes_batch = is_coalesced and not sizes
    return (
        *(0, 0, 0, 0, _numel(sizes), _numel(get("output_sizes"))),
        *(NO_PEER if peer is None else peer, dump.groups.index(group), len(dump.stacks) - 1),
        *(0 if closes_batch else OP_CODES[op.kernel], dtype_code((get("input_dtypes") or [""])[0])),
        *(0, backend == "gloo", closes_batch, False),
    )


def _stack(frames: list[dict[str, Any]], stacks: Sites) -> Stack:
    """Line numbers find a stack that was seen before, and one comparison confirms it."""
    lines = tuple(map(LINE, frames))
    known = stacks.get(lines)
    if known is None or known[0] != frames:
        built = (
            frame_at(_text(f["filename"]), _text(f["name"]), _number(f["line"])) for f in frames
        )
        known = stacks[lines] = frames, tuple(built)[::-1]
    return known[1]


@lru_cache(maxsize=4096)
def _parse_name(text: str) -> tuple[str, Op, int | None, bool]:
    match = NAME.match(text)
    assert match is not None
    peer = int(match[4]) if match[4] else None
    return match[1] or "nccl", op_named(match[2]), peer, match[2].endswith("coalesced")


@lru_cache(maxsize=4096)
def _ranks(text: str) -> tuple[int, ...]:
    ranks = tuple(map(int, re.findall(r"\d+", text)))
    if max(ranks, default=0) >= LARGEST_WORLD:
        raise EvidenceError(f"is from a job over the limit of {LARGEST_WORLD:,} ranks")
    return ranks


def _text(value: object) -> str:
    if not isinstance(value, str | None):
        raise TypeError
    return value or ""


def _number(value: Any) -> int:
    number = int(value or 0)
    return number if 0 <= number < LARGEST_NUMBER else 0


def _numbers(values: Sequence[Any]) -> NDArray[np.int64]:
    try:
        numbers = np.frombuffer(array("q", values), np.int64)
    except (TypeError, OverflowError):  # some are missing, or are not plain integers
        numbers = np.array(list(map(_number, values)), np.int64)
    return np.where((numbers >= 0) & (numbers < LARGEST_NUMBER), numbers, 0)


def _numel(sizes: Any) -> int:
    total = 0
    for size in sizes or ():
        total += math.prod(map(int, size[:16]))
    return _number(total)
