"""The one table of operations, and the codes that traces store.

Codes are positions in these tuples and are part of the trace format: append, never reorder.
"""

from enum import Enum, IntEnum
from functools import lru_cache
from typing import NamedTuple


class Role(Enum):
    COLLECTIVE = "collective"
    SEND = "send"
    RECV = "recv"


class Op(NamedTuple):
    kernel: str  # its name in torch's `c10d` operator namespace
    name: str  # shared by its list, tensor and coalesced variants
    role: Role = Role.COLLECTIVE
    needs_everyone: bool = False  # no member can finish before all have started


OPS = (
    Op("", "collective"),  # stands for any operator that a later torch adds
    Op("allreduce_", "all_reduce", needs_everyone=True),
    Op("allreduce_coalesced_", "all_reduce", needs_everyone=True),
    Op("broadcast_", "broadcast"),
    Op("reduce_", "reduce"),
    Op("allgather_", "all_gather", needs_everyone=True),
    Op("_allgather_base_", "all_gather", needs_everyone=True),
    Op("allgather_coalesced_", "all_gather", needs_everyone=True),
    Op("allgather_into_tensor_coalesced_", "all_gather", needs_everyone=True),
    Op("reduce_scatter_", "reduce_scatter", needs_everyone=True),
    Op("_reduce_scatter_base_", "reduce_scatter", needs_everyone=True),
    Op("reduce_scatter_tensor_coalesced_", "reduce_scatter", needs_everyone=True),
    Op("gather_", "gather"),
    Op("gather_into_tensor_", "gather"),
    Op("scatter_", "scatter"),
    Op("alltoall_", "all_to_all"),
    Op("alltoall_base_", "all_to_all"),
    Op("barrier", "barrier", needs_everyone=True),
    Op("monitored_barrier_", "monitored_barrier", needs_everyone=True),
    Op("send", "send", Role.SEND),
    Op("recv_", "recv", Role.RECV),
    Op("recv_any_source_", "recv", Role.RECV),
)
OP_CODES = {op.kernel: code for code, op in enumerate(OPS)}


@lru_cache(maxsize=1024)
def op_named(text: str) -> Op:
    """From a name in a log, a dump or a stack, such as `_ALLGATHER_BASE` or `irecv`."""
    plain = text.lower().replace("_", "").removeprefix("i")
    names = (op for op in OPS[1:] if plain.startswith(op.name.replace("_", "")))
    return max(names, key=lambda op: len(op.name), default=OPS[0])


# After "none", in the order of c10d's `ReduceOp::RedOpType`.
REDUCE_OPS = (None, "sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")

DTYPES = (
    *(None, "other", "bool", "uint8", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
    *("uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"),
    *("float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"),
)

# The size that every member of an op must give alike. The ops not listed may be uneven.
SHARED_SIZE = {
    **dict.fromkeys(("all_reduce", "broadcast", "reduce", "reduce_scatter"), "numel_in"),
    "all_gather": "numel_out",
}

NO_PEER = -1
# A record has one byte for the calls between a call and its wait.
LONGEST_OVERLAP = 255


class State(IntEnum):
    """What is known about the work behind a call. NumPy compares `.value` several times faster."""

    UNKNOWN = 0  # issued, and nothing has told us since whether it finished
    PENDING = 1  # unfinished at the last reading
    FINISHED = 2
    FAILED = 3
    REJECTED = 4  # refused before launch, so it holds no place in its sequence
    CAPTURED = 5  # recorded into a CUDA graph, so nothing ran


class Awaited(IntEnum):
    """How the caller came to depend on a call's work."""

    NOT_YET = 0
    AT_ONCE = 1  # before it issued anything else
    LATER = 2  # after further calls, or out of our sight
    WITH_NEXT = 3  # only together with a later call, as for all but the last of DDP's buckets
    FOR_A_WHILE = 4  # with a time limit of the caller's own, after which it may go on
