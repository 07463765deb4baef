"""Process groups, and one rank's view of each."""

from dataclasses import dataclass, field
from enum import Enum

LARGEST_WORLD = 1 << 20
WORLD_LABEL = "default_pg"


class Progress(Enum):
    """How a rank learns that work on a group has finished."""

    HOST = "host"  # the work runs on the host, and a wait returns when it is done
    QUEUE = "queue"  # the work is queued on a device; at best, a status counter tells


@dataclass(frozen=True, eq=False)
class Group:
    """One backend of one process group. Every rank of a `Job` shares the same instance."""

    name: str
    description: str
    backend: str
    members: tuple[int, ...] = field(repr=False)  # global ranks in group order; empty if unknown

    @property
    def label(self) -> str:
        return f"group {self.name[:8]}" if self.description == "undefined" else self.description


@dataclass(frozen=True)
class Membership:
    group: Group
    timeout: float | None
    progress: Progress
    first_seq: int = 0  # the collective count when recording began
    # After a late enable(), a count may be offset from that of the other members.
    exact_collectives: bool = True
    exact_sends: bool = True
    destroyed_at: float | None = None
    finished_seq: int = 0  # known to be over, from a counter rather than from records
    # Replays are not seen, so a member that replays where another calls falls behind in number.
    has_graphs: bool = False
    is_numbered: bool = True  # False where the evidence gives no group or sequence number
