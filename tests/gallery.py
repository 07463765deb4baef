"""One job for each fault that the views must show, at any size: tensor times data parallel."""

import random
import signal

from ncclwatch.model.process import Ending
from tests.synthetic import Script, stack_at

STEP, HANG_SECONDS = 0.25, 1800
FAULTS = ("straggler", "mismatch", "deadlock", "slow")


def culprits_of(fault, size):
    odd = size * 5 // 8
    return sorted([odd, odd ^ 1]) if fault == "deadlock" else [odd]


def faulty_job(fault, size, steps=24, stuck_in="ask_reward_server"):
    script, width, dice = Script(size), 2 if size < 64 else 8, random.Random(size)
    tensor = [script.group(range(at, at + width), "mesh_tp") for at in range(0, size, width)]
    data = [script.group(range(at, size, width), "mesh_dp") for at in range(width)]
    odd = size * 5 // 8
    for process in script:
        node = process.rank // max(width, 8 * (size > 8))
        process.host, process.skew = f"node{node}", node * 37.0 % 300
    forward, backward = stack_at("forward", 41), stack_at("average_gradients", 58)

    def meet(groups, arrivals, stack, numel):
        for group in groups:
            done = max(arrivals[rank] for rank in group.members) + 0.02
            for rank in group.members:
                script[rank].call(
                    "all_reduce", group, arrivals[rank], done, stack=stack, numel=numel
                )
                arrivals[rank] = done + 0.05 + dice.uniform(0, 0.01)

    now = [1.0] * size
    for step in range(steps):
        for process in script:
            changes = process.fields.setdefault("label_changes", {})
            changes[step] = process.clock(now[process.rank]), {"step": str(step)}
            now[process.rank] += 0.1 + (STEP if fault == "slow" and process.rank == odd else 0)
        meet(tensor, now, forward, 4096)
        meet([script.world] if fault == "mismatch" else data, now, backward, 1 << 20)
    if fault == "slow":
        return script.job(now=max(now))

    now = [at + 0.1 for at in now]
    home, end = tensor[odd // width], max(now) + HANG_SECONDS
    if fault == "mismatch":
        home = script.world
    else:
        meet([group for group in tensor if group is not home], now, forward, 4096)
    for process in script:
        rank, at = process.rank, now[process.rank]
        if rank not in home.members:
            process.call("all_reduce", data[rank % width], at, stack=backward, numel=1 << 20)
        elif fault == "deadlock" and rank in (odd, odd ^ 1):
            process.call("recv", script.world, at, peer=rank ^ 1, stack=stack_at("exchange", 33))
        elif rank != odd:
            process.call("all_reduce", home, at, stack=forward, numel=4096)
        elif fault == "mismatch":
            process.call("broadcast", home, at, stack=stack_at("share_config", 12), peer=0)
        for sampled_at in (30, 900, 1620):
            stack = next(s for s, n in process.stacks.items() if n == process.rows[-1]["stack"])
            is_stuck = fault == "straggler" and rank == odd
            process.seen_at(at + sampled_at, stack_at(stuck_in, 77) if is_stuck else stack)
        if rank == 0:
            process.fields["ending"] = Ending(died_at=process.clock(end), exit_code=-signal.SIGABRT)
    return script.job(now=end + 0.5, timeout=HANG_SECONDS)
