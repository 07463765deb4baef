"""One rank's dump, in one shape whatever its schema. Every field of a dump is optional."""

import math
import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from ncclwatch.model.errors import DamagedTraceError
from ncclwatch.model.frames import Stack, frame_at
from ncclwatch.model.groups import LARGEST_WORLD
from ncclwatch.model.ops import Op, op_named
from ncclwatch.sources.sketch import dtype_code

NAME = re.compile(r"(?:(\w+):)?(\w*)(?: (\d{1,7})(?:->|<-)(\d{1,7}))?")
LARGEST_NUMBER = 1 << 62
Sites = dict[object, Stack]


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
    backend, name, peer = _parse_name(raw.get("profiling_name", ""))
    group, description = raw.get("process_group") or (raw.get("pg_id", 0), "")
    group = str(group) if isinstance(group, int) else _text(group)
    if group not in dump.timeouts:
        dump.timeouts[group] = _number(raw.get("timeout_ms")) / 1000
        dump.descriptions[group] = _text(description) or dump.descriptions.get(group, "")
        dump.status_ids[group] = _number(raw.get("pg_id"))
    seq = _number(raw.get("collective_seq_id", raw.get("seq_id")))
    if backend == "gloo" and _number(raw.get("op_id")) > seq:
        dump.hides_transfers = True
    dump.has_one_counter |= "seq_id" in raw
    frames = tuple((f["filename"], f["name"], f["line"]) for f in raw.get("frames") or ())
    if frames not in stacks:
        stacks[frames] = tuple(
            frame_at(_text(f), _text(n), _number(at)) for f, n, at in frames[::-1]
        )
    closes_batch = name.endswith("coalesced") and not raw.get("input_sizes")
    return Entry(
        record_id=_number(raw.get("record_id", place)),
        group=group,
        backend=backend,
        op=op_named("" if closes_batch else name.removesuffix("_oop")),
        peer=peer,
        seq=seq,
        p2p_seq=_number(raw.get("p2p_seq_id")),
        numel_in=_numel(raw.get("input_sizes")),
        numel_out=_numel(raw.get("output_sizes")),
        dtype=dtype_code(_text(next(iter(raw.get("input_dtypes") or ()), ""))),
        created_ns=_number(raw.get("time_created_ns")),
        stack=stacks[frames],
        closes_batch=closes_batch,
        # Gloo never changes the state, and retires a call that timed out too.
        is_over=bool(raw.get("retired")) if backend == "gloo" else raw.get("state") == "completed",
    )


@lru_cache(maxsize=4096)
def _parse_name(text: str) -> tuple[str, str, int | None]:
    match = NAME.match(text)
    assert match is not None
    return match[1] or "nccl", match[2], int(match[4]) if match[4] else None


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
    return min(max(int(value or 0), 0), LARGEST_NUMBER)


def _numel(sizes: Any) -> int:
    return _number(sum(math.prod(map(int, size[:16])) for size in sizes or ()))
