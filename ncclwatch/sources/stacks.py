"""Read waits off bare stacks, as `ncclwatch attach` saves them."""

import re
from collections import Counter
from dataclasses import replace

from ncclwatch.model.frames import Stack
from ncclwatch.model.groups import Group, Membership, Progress
from ncclwatch.model.job import Job, Rank
from ncclwatch.model.ops import OPS, Op, Role, op_named
from ncclwatch.model.process import MAIN_THREAD, STOPPED_STATES
from ncclwatch.sources.sketch import Sketch

IN_TORCH_DISTRIBUTED = re.compile(
    r"/torch/distributed/(distributed_c10d|_functional_collectives|rendezvous|utils)\.py"
    r"|/torch/nn/parallel/distributed\.py|/torch/distributed/(fsdp|pipelining|tensor)/"
)
# Where a host waits for its peers without saying so.
MAY_WAIT = re.compile(r"_engine_run_backward|synchronize")
LONG_AGO_SECONDS = 3600


def call_in(stack: Stack) -> Op | None:
    """The call that a thread is blocked in, if its stack ends inside torch.distributed."""
    frames = [frame for frame in stack if not frame.file.endswith(("/_ops.py", "/c10d_logger.py"))]
    inside = [frame for frame in frames[-3:] if frame.library == "torch"]
    if not frames or not IN_TORCH_DISTRIBUTED.search(frames[-1].file):
        return None
    return next((op for frame in inside if (op := op_named(frame.function)) != OPS[0]), OPS[0])


def with_waits(job: Job) -> Job:
    """Ranks that stand still in a call, or where most others do, wait for the odd ones out."""
    still = {n: stack for n, rank in job.ranks.items() if (stack := _standing_stack(rank))}
    crowds = Counter(map(_place, still.values()))
    waiters = {
        number: stack
        for number, stack in still.items()
        if call_in(stack) or MAY_WAIT.search(stack[-1].function)
    }
    # On a GPU, hosts wait at some later line that needs a result.
    waiters = waiters or {
        number: stack
        for number, stack in still.items()
        if 2 * crowds[_place(stack)] > len(job.ranks) > 1
    }
    waited_at = set(map(_place, waiters.values()))
    # A rank that passes through the waiters' call shows that the job advances.
    moving = (rank for rank in job.ranks.values() if not rank.standing_stack)
    if any(_place(sample.main_stack) in waited_at for rank in moving for sample in rank.samples):
        waiters = {}
    group = Group("?", "undefined", "unknown", tuple(range(job.world_size)))
    since = min(rank.observed_at for rank in job.ranks.values()) - LONG_AGO_SECONDS
    ranks = {}
    for number, rank in job.ranks.items():
        sketch = Sketch()
        sketch.join(Membership(group, None, Progress.HOST, is_numbered=False))
        if stack := waiters.get(number, ()):
            op = call_in(stack) or OPS[0]
            sketch.add_wait(
                op if op.role is Role.COLLECTIVE else OPS[0], group, since, None, stack=stack
            )
        has_stacks = any(sample.threads for sample in rank.samples)
        ranks[number] = replace(
            rank,
            **sketch.evidence(),
            threads={0: MAIN_THREAD},
            started_at=since,
            heartbeat_at=rank.observed_at,
            is_placed=has_stacks,
            may_wait_unseen=_may_wait_in_own_line(rank),
        )
    return replace(job, ranks=ranks)


def _standing_stack(rank: Rank) -> Stack:
    is_stopped = any(sample.state in STOPPED_STATES for sample in rank.samples)
    return () if is_stopped else rank.standing_stack


def _place(stack: Stack) -> tuple[str, ...]:
    return tuple(frame.place for frame in stack)


def _may_wait_in_own_line(rank: Rank) -> bool:
    """`work.wait()` and `.item()` are native, and sleep on a futex or spin."""
    stack = rank.standing_stack
    threads = (t for sample in rank.samples for t in sample.threads if t.stack == stack)
    like_a_wait = any("futex" in t.kernel_wait or t.mostly_runs for t in threads)
    return bool(stack) and stack[-1].library is None and like_a_wait
