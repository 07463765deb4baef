"""One collective or point-to-point call, and one call that sets groups up or down."""

from dataclasses import dataclass

from ncclwatch.model.frames import Stack
from ncclwatch.model.groups import Group
from ncclwatch.model.ops import OPS, State
from ncclwatch.model.wording import counted, ranks_named

INIT, NEW_GROUP, DESTROY = "init_process_group", "new_group", "destroy_process_group"


@dataclass(frozen=True)
class Call:
    """Times are seconds since the epoch, by the clock of the rank's own host."""

    rank: int
    op: str
    group: Group | None
    seq: int
    numel_in: int
    numel_out: int
    dtype: str | None
    peer: int | None  # the root of a collective, or the other end; a global rank
    tag: int | None
    reduce_op: str | None
    input_splits: tuple[int, ...] | None
    output_splits: tuple[int, ...] | None
    thread: str
    stack: Stack
    state: State
    issued_at: float
    finished_at: float | None  # also the time of a failure
    error: str | None


@dataclass(frozen=True)
class SetupCall:
    function: str  # init_process_group, new_group, split_group or destroy_process_group
    members: tuple[int, ...]  # empty when the call concerns the whole world
    timeout: float | None
    stack: Stack
    issued_at: float
    finished_at: float | None = None
    error: str | None = None
    is_local: bool = False  # only the members need to make it


def describe_call(call: Call | SetupCall, in_full: bool = False) -> str:
    if isinstance(call, SetupCall):
        members = f" ({ranks_named(call.members)})" if call.members else ""
        return call.function + members
    if not call.seq and call.tag is None:
        return "a call" if call.op == OPS[0].name else call.op
    details = [call.group.label if call.group else "an unknown group"]
    if call.op in ("send", "recv"):
        peer = "any rank" if call.peer is None else f"rank {call.peer}"
        details.append(f"{'to' if call.op == 'send' else 'from'} {peer}")
    elif call.peer is not None:
        details.append(f"root {call.peer}")
    numel = call.numel_out if call.op == "scatter" else call.numel_in or call.numel_out
    if call.tag:
        details.append(f"tag {call.tag}")
    if numel or call.dtype:
        details.append(f"{numel:,} x {call.dtype}" if call.dtype else counted(numel, "element"))
    if in_full and call.reduce_op:
        details.append(call.reduce_op)
    return f"{call.op}{f' #{call.seq}' if call.seq else ''} ({', '.join(details)})"
