"""A real training step: the share that recording takes, and its wait for the GIL in backward."""

import os
import subprocess
import sys
import threading
import time
from statistics import median

from benchmarks.tools import in_turns, take_turns

MODES, WARM_UP, STEPS, BUSY_STEPS = ("bare", "ncclwatch"), 3, 20, 30


def measure(_scratch):
    for wrapper in ("DDP", "FSDP2"):
        _, steps = in_turns([sys.executable, "-m", __name__, wrapper], MODES[1:], WARM_UP + STEPS)
        took, ours, calls = (median(s["ncclwatch"][n] for s in steps[WARM_UP:]) for n in range(3))
        name = f"Share of a {wrapper} step of {took * 1e3:.0f} ms and {calls:.0f} calls"
        yield name, f"{ours / took:.2%}", "xpu_timer publishes 0.5%"
    _, steps = in_turns([sys.executable, "-m", __name__, "busy"], MODES, WARM_UP + BUSY_STEPS)
    bare, ours = (median(step[mode] for step in steps[WARM_UP:]) * 1e3 for mode in MODES)
    yield "DDP's backward beside a busy Python thread", f"{ours:.0f} ms", f"Without: {bare:.0f} ms"


class Meter:
    """The step's own noise is many times our share, so the CPU time of our code is taken directly:
    our hooks less the backend's launch and the wait within them, and our thread."""

    def __init__(self):
        from torch.distributed import ProcessGroup

        from ncclwatch.capture import journal, kernels, method_hooks, state, waits

        self.spent, self.journal = 0.0, state.recorder.journal
        self.clock = time.pthread_getcpuclockid(state.session.monitor.thread.ident)
        self.thread = threading.local()
        ours = [
            (ProcessGroup, name) for name in method_hooks.METHODS if hasattr(ProcessGroup, name)
        ]
        ours += [(kernels, "_issue"), (type(state.recorder), "launched")]
        ours += [(journal.Journal, "close"), (waits.Waits, "begin"), (waits.Waits, "returned")]
        for owner, name in ours:
            setattr(owner, name, self._timed(getattr(owner, name), is_ours=True))
        method_hooks.launch = self._timed(method_hooks.launch, is_ours=False)

    def _timed(self, function, is_ours):
        from ncclwatch.capture.call_sites import OUR_HOOKS

        def timed(*args):
            was_ours = self._count(is_ours)
            result = function(*args)
            self._count(was_ours)
            return result

        # As one of our hooks, it is not among the frames at which the walk of a stack ends.
        timed.__code__ = timed.__code__.replace(co_filename=OUR_HOOKS)
        return timed

    def _count(self, is_ours):
        since = getattr(self.thread, "since", None)
        if is_ours != (since is not None):
            now = time.thread_time()
            self.spent += now - (since or now)
            self.thread.since = now if is_ours else None
        return since is not None

    def read(self):
        return self.spent + time.clock_gettime(self.clock), self.journal.latest_index


def _job(wrapper, mode, store=None):
    """Rank 0 starts rank 1, and gives it its turns. The busy thread needs the second core."""
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torch.nn.parallel import DistributedDataParallel

    import ncclwatch

    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    if mode == "ncclwatch":
        ncclwatch.enable()
    rank, size, partner = int(store is not None), 1 if wrapper == "busy" else 2, None
    store = store or f"file://{os.environ['NCCLWATCH_DIR']}-{os.getpid()}"
    if rank < size - 1:
        command = [sys.executable, "-m", __spec__.name, wrapper, mode, store]
        partner = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    dist.init_process_group("gloo", store, rank=rank, world_size=size)
    layers = [torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4)]
    model = torch.nn.Sequential(*layers)
    if wrapper == "FSDP2":
        for part in (*layers, model):
            fully_shard(part)
    else:
        model = DistributedDataParallel(
            model, **{"bucket_cap_mb": 1.2} if wrapper == "busy" else {}
        )
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        if partner:
            os.write(partner.stdin.fileno(), b"\n")
        began, (spent, calls) = time.perf_counter(), meter.read()
        model(torch.randn(8, 128, 256)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        now = meter.read()
        return time.perf_counter() - began, now[0] - spent, now[1] - calls

    def backward_beside_a_busy_thread():
        loss, done = model(torch.randn(1, 32, 256)).square().mean(), []
        (
            busy := threading.Thread(target=lambda: sum(1 for _ in iter(lambda: bool(done), True)))
        ).start()
        began = time.perf_counter()
        loss.backward()
        done.append(time.perf_counter() - began)
        busy.join()
        return done[0]

    meter = None if wrapper == "busy" else Meter()
    take_turns({}, step if meter else backward_beside_a_busy_thread)
    if partner:
        partner.communicate()
    dist.destroy_process_group()


if __name__ == "__main__":
    _job(*sys.argv[1:])
