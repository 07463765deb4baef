"""Programs that report what they can observe, to be run with and without ncclwatch."""

import atexit
import gc
import hashlib
import itertools
import os
import random
import signal
import sys
import threading
import time
import warnings
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel

import ncclwatch
from tests.jobs.common import hold_until, init, let_gloo_settle, ones, report, start
from tests.jobs.recorded import network, train


def observe(program, watched):
    random.seed(0)
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    if watched:
        ncclwatch.enable()
    init()
    assert handlers == [signal.getsignal(number) for number in signal.valid_signals()]
    with warnings.catch_warnings(record=True) as warned:
        seen = globals()[program]()
    report([seen, [str(warning.message) for warning in warned], random.random(), gc.isenabled()])
    dist.barrier()
    # Without ncclwatch too, Gloo's teardown can deadlock with a thread that still frees tensors.
    time.sleep(0.2)
    dist.destroy_process_group()
    sys.exit(3)


def digest(model):
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    return hashlib.sha256(weights.numpy().tobytes()).hexdigest()


def weights():
    model = DistributedDataParallel(network(), bucket_cap_mb=0.001)
    train(model)
    return digest(model)


def graph_breaks():
    from torch._dynamo.utils import counters

    class Chatty(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network()

        def forward(self, x):
            total = x.sum().detach()
            work = dist.all_reduce(total, async_op=True)
            y = self.network(x)
            work.wait()
            dist.barrier()
            return y + functional.all_reduce(total, "sum", dist.group.WORLD)

    model = DistributedDataParallel(Chatty())
    train(torch.compile(model, backend="aot_eager"))
    breaks = sum(counters["graph_break"].values())
    assert breaks > 0
    return digest(model), breaks, counters["stats"]["unique_graphs"], counters["frames"]["total"]


def lifetimes():
    """Whether each tensor is freed with no further call, and no garbage collection."""
    gc.disable()
    peer = 1 - dist.get_rank()
    uses = {
        "sync": dist.all_reduce,
        "waited": lambda x: dist.all_reduce(x, async_op=True).wait(),
        "dropped": lambda x: dist.all_reduce(x, async_op=True),
        "future": lambda x: dist.all_reduce(x, async_op=True).get_future().wait(),
        "from C++": lambda x: functional.wait_tensor(
            torch.ops._c10d_functional.all_reduce_(x, "sum", dist.group.WORLD.group_name)
        ),
        "transfer": lambda x: (dist.send if peer else dist.recv)(x, peer),
    }
    freed = {}
    for name, use in uses.items():
        tensor = ones()
        storage = StorageWeakRef(tensor.untyped_storage())
        use(tensor)
        del tensor
        # Gloo's own thread lets go of the tensor a moment after the call has finished.
        deadline = time.monotonic() + 10
        while not storage.expired() and time.monotonic() < deadline:
            time.sleep(0.001)
        freed[name] = storage.expired()

    group = dist.new_group()
    dist.all_reduce(ones(), group=group)
    let_gloo_settle()
    dist.destroy_process_group(group)
    reference = weakref.ref(group)
    del group
    freed["group"] = reference() is None
    assert all(freed.values()), freed
    return freed


def errors():
    seen = []
    for call in (
        lambda: dist.all_reduce(ones(), dist.ReduceOp.BAND),
        lambda: dist.broadcast(ones(), src=5),
        lambda: dist.new_group([0, 7]),
        lambda: dist.init_process_group("gloo"),
    ):
        try:
            call()
        except Exception as error:
            seen.append(repr(error))
    assert len(seen) == 4
    return seen


def busy_thread():
    done, interval = [], sys.getswitchinterval()
    (busy := threading.Thread(target=lambda: any(bool(done) for _ in itertools.count()))).start()
    model = DistributedDataParallel(network(), bucket_cap_mb=0.001)
    train(model)
    done.append(True)
    busy.join()
    return digest(model), sys.getswitchinterval() == interval


def python_group():
    """pybind11 must still tell our wrappers from a subclass's own methods."""

    class Plain(dist.ProcessGroup):
        pass

    try:
        Plain(0, 1).allreduce([ones()], dist.AllreduceOptions())
    except RuntimeError as error:
        return str(error).splitlines()[0]


def python_work():
    class Plain(dist.Work):
        def wait(self, timeout=None):
            return "mine"

    class Inheriting(dist.Work):
        pass

    try:
        Inheriting().wait(timedelta(milliseconds=10))
    except RuntimeError as error:
        return Plain().wait(), repr(error)


def ends_with_work_in_flight():
    """Rank 0's script is over before the call that it left open can finish."""
    if start() == 0:
        functional.all_reduce(ones(), "sum", dist.group.WORLD)
        atexit.register(report, "ending")
    else:
        hold_until("result-0")
        time.sleep(1)
        dist.all_reduce(ones())
        dist.destroy_process_group()


def error_in_our_hook():
    from ncclwatch.capture.call_sites import CallSites

    start()
    dist.all_reduce(ones())
    CallSites.at = lambda *_: 1 / 0
    total = ones()
    for _ in range(3):
        dist.all_reduce(total)
    report(total.tolist())
    dist.destroy_process_group()


def signal_handler_interrupts_our_hook():
    from ncclwatch.capture.call_sites import CallSites

    def preempt(number, frame):
        raise TimeoutError

    start()
    signal.signal(signal.SIGUSR1, preempt)
    here, CallSites.at = CallSites.at, lambda *_: signal.raise_signal(signal.SIGUSR1)
    try:
        dist.all_reduce(ones())
    except TimeoutError:
        report("reached the script")
    CallSites.at = here
    dist.all_reduce(ones())


def keeps_secrets():
    sys.argv.append(os.environ["API_TOKEN"])
    password = os.environ["API_TOKEN"]
    rank = start(stall_seconds=1)
    dist.broadcast_object_list([password])
    if rank == 0:
        hold_until()
    dist.barrier()


def plain_job():
    start()
    dist.all_reduce(ones())
    dist.destroy_process_group()


def ends_after_an_unusual_tensor():
    """It cannot take the shortcut of torch 2.14, and the group is left for Python's end."""
    start()
    dist.all_reduce(torch.ones(2, dtype=torch.cfloat).conj().imag.contiguous()._neg_view())
    time.sleep(0.2)
