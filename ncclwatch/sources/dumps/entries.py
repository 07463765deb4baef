"""One rank's dump, in one shape whatever its schema. Every field of a dump is optional."""

import math
import re
from dataclasses import dataclass, field
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from ncclwatch.model.errors import DamagedTraceError
from ncclwatch.model.frames import Stack, frame_at
from ncclwatch.model.groups import LARGEST_WORLD
from ncclwatch.model.ops import OPS, Op, op_named
from ncclwatch.sources.sketch import dtype_code

NAME = re.compile(r"(?:(\w+):)?(\w*)(?: (\d{1,7})(?:->|<-)(\d{1,7}))?")
LARGEST_NUMBER = 1 << 62
LINE = itemgetter("line")
Sites = dict[tuple[int, ...], tuple[object, Stack]]


@dataclass(slots=True)
class Entry:
    record_id: int
    group: str
    backend: str
    op: Op
    peer: int | None  # in the group
    seq: int
    p2p_seq: int
    numel_in: int
    numel_out: int
    dtype: int
    created_ns: int
    stack: Stack
    closes_batch: bool
    is_over: bool
    overlap: int = 0


class Status(NamedTuple):
    enqueued: int
    completed: int


@dataclass
class Dump:
    entries: list[Entry] = field(default_factory=list)
    members: dict[str, tuple[int, ...]] = field(default_factory=dict)
    descriptions: dict[str, str] = field(default_factory=dict)
    timeouts: dict[str, float] = field(default_factory=dict)
    statuses: dict[int, Status] = field(default_factory=dict)  # by the process's own group id
    status_ids: dict[str, int] = field(default_factory=dict)
    hides_transfers: bool = False  # Gloo counts them, and records none
    has_one_counter: bool = False  # before torch 2.4, sends and receives advance it too

    @property
    def times(self) -> list[int]:
        return [entry.created_ns for entry in self.entries]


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
        raw = data.get("entries") or ()
        dump.entries = [_entry(one, place, dump, stacks) for place, one in enumerate(raw)]
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError):
        raise DamagedTraceError("has a field of the wrong kind; copy it again") from None
    dump.entries.sort(key=lambda entry: entry.record_id)
    return dump


def _entry(raw: dict[str, Any], place: int, dump: Dump, stacks: Sites) -> Entry:
    get = raw.get
    sizes = get("input_sizes")
    backend, op, peer, is_coalesced = _parse_name(get("profiling_name", ""))
    group, description = get("process_group") or (get("pg_id", 0), "")
    group = str(group) if isinstance(group, int) else _text(group)
    if group not in dump.timeouts:
        dump.timeouts[group] = _number(get("timeout_ms")) / 1000
        dump.descriptions[group] = _text(description) or dump.descriptions.get(group, "")
        dump.status_ids[group] = _number(get("pg_id"))
        dump.has_one_counter |= "seq_id" in raw
    seq = _number(get("collective_seq_id") or get("seq_id"))
    if backend == "gloo" and (get("op_id") or 0) > seq:
        dump.hides_transfers = True
    closes_batch = is_coalesced and not sizes
    return Entry(
        record_id=_number(get("record_id", place)),
        group=group,
        backend=backend,
        op=OPS[0] if closes_batch else op,
        peer=peer,
        seq=seq,
        p2p_seq=_number(get("p2p_seq_id")),
        numel_in=_numel(sizes),
        numel_out=_numel(get("output_sizes")),
        dtype=dtype_code((get("input_dtypes") or [""])[0]),
        created_ns=_number(get("time_created_ns")),
        stack=_stack(get("frames") or [], stacks),
        closes_batch=closes_batch,
        # Gloo never changes the state, and retires a call that timed out too.
        is_over=bool(get("retired")) if backend == "gloo" else get("state") == "completed",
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
        raise DamagedTraceError(f"is from a job over the limit of {LARGEST_WORLD:,} ranks")
    return ranks


def _text(value: object) -> str:
    if not isinstance(value, str | None):
        raise TypeError
    return value or ""


def _number(value: Any) -> int:
    number = int(value or 0)
    return number if 0 <= number < LARGEST_NUMBER else 0


def _numel(sizes: Any) -> int:
    total = 0
    for size in sizes or ():
        total += math.prod(map(int, size[:16]))
    return _number(total)
