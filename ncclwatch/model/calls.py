"""One collective or point-to-point call, and one call that sets groups up or down."""

from dataclasses import dataclass

from ncclwatch.model.frames import Stack
from ncclwatch.model.groups import Group
from ncclwatch.model.ops import State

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
