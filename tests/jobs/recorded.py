"""Healthy jobs that exercise everything the recorder must see."""

import gc
import os
import threading
import tracemalloc
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import ncclwatch
from tests.jobs.common import (
    backend_count,
    hold_until,
    init,
    my_rank,
    ones,
    report,
    start,
)


def every_op():
    rank = start(timeout=77)
    pair = dist.new_group([1, 2], timeout=timedelta(seconds=55))
    dist.all_reduce(ones(5), dist.ReduceOp.MAX)
    dist.broadcast(torch.zeros(6, dtype=torch.int64), src=2)
    dist.reduce(ones(7), dst=1)
    dist.all_gather([ones(2) for _ in range(3)], ones(2))
    dist.gather(ones(2), [ones(2) for _ in range(3)] if rank == 1 else None, dst=1)
    dist.scatter(ones(2), [ones(2) for _ in range(3)] if rank == 1 else None, src=1)
    dist.all_to_all_single(ones(3 * (rank + 1)), ones(6), [rank + 1] * 3, [1, 2, 3])
    dist.barrier()
    dist.monitored_barrier()
    if rank == 1:
        dist.send(ones(8), dst=2, group=pair, tag=9)
        dist.send(ones(8), dst=2, group=pair)
    if rank == 2:
        dist.recv(ones(8), src=1, group=pair, tag=9)
        dist.recv(ones(8), group=pair)
    if rank > 0:
        dist.broadcast(ones(), src=2, group=pair)
    dist.destroy_process_group()


def network():
    torch.manual_seed(0)
    layers = (torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Dropout(), torch.nn.Linear(64, 8))
    return torch.nn.Sequential(*layers)


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(my_rank())
    for _ in range(3):
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def ddp():
    train(DistributedDataParallel(network(), bucket_cap_mb=0.001))


def ddp_with_comm_hook():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    model = DistributedDataParallel(network())
    model.register_comm_hook(None, allreduce_hook)
    train(model)


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    model, mesh = network(), init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    train(fully_shard(model, mesh=mesh))


def dtensor():
    from torch.distributed._tensor import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (2,))
    left = distribute_tensor(torch.ones(4, 4), mesh, [Shard(1)])
    right = distribute_tensor(torch.ones(4, 4), mesh, [Shard(0)])
    (left @ right).full_tensor()
    left.full_tensor()


def compiled():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def reduce_twice(x):
        y = functional.all_reduce(x.sin(), "sum", dist.group.WORLD)
        dist.all_reduce(y)
        return y.cos()

    for _ in range(3):
        reduce_twice(ones())


def inference_mode():
    with torch.inference_mode():
        functional.all_reduce(ones(), "sum", dist.group.WORLD).sum()
        dist.all_reduce(ones())


def fake_and_meta():
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    dist.all_reduce(torch.ones(4, device="meta"))
    with FakeTensorMode():
        dist.all_reduce(torch.ones(4))
    for mode in ("fake", "symbolic"):
        make_fx(lambda x: dist.all_reduce(x) or x, tracing_mode=mode)(ones())
    dist.all_reduce(ones())


def counted(workload):
    start()
    globals()[workload]()
    report(backend_count())
    dist.destroy_process_group()


def two_lines_far_out():
    start()
    library = {"dist": dist}
    source = "def descend(n, x):\n    return descend(n - 1, x) if n else dist.all_reduce(x)"
    exec(compile(source, "/env/site-packages/deep/plumbing.py", "exec"), library)
    for _ in range(3):
        library["descend"](150, ones())
        library["descend"](150, ones())


def rejected_then_accepted():
    if start() == 0:
        with suppress(RuntimeError, ValueError):
            dist.group.WORLD.allgather([[ones()]], [ones()])
    dist.all_reduce(ones())


def many_threads():
    start(ring_calls=2000)
    groups = [dist.new_group() for _ in range(4)]

    def reduce_often(group):
        for _ in range(100):
            dist.all_reduce(ones(), group=group)

    threads = [
        threading.Thread(target=reduce_often, args=(group,), name=f"reducer-{number}")
        for number, group in enumerate(groups)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def timeout_changed_later():
    start()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=42))
    report("changed")
    hold_until()


def two_backends():
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    ncclwatch.enable()
    init(backend="cpu:gloo,cuda:fake")
    dist.all_reduce(ones())


def churn(rounds):
    """Every call has a stack and splits that were never seen before."""
    start(ring_calls=256)
    quiet = dist.new_group([0])
    dist.barrier(quiet)
    tracemalloc.start()
    usage = []
    for number in range(1, rounds + 1):
        name = os.urandom(300).hex()
        source = f"dist.all_to_all_single(ones({number}), ones({number}), [{number}], [{number}])"
        exec(compile(source, f"/generated/{name}.py", "exec"))
        if number in (rounds // 2, rounds):
            gc.collect()
            ours = [tracemalloc.Filter(True, f"{ncclwatch.__path__[0]}/*")]
            blocks = tracemalloc.take_snapshot().filter_traces(ours).traces
            usage.append(sum(block.size for block in blocks))
    report(usage)


def through_different_hooks():
    """Only a plain tensor is recorded at the method."""
    data = torch.nn.Parameter(ones(), requires_grad=False) if start() else ones()
    dist.all_reduce(data, dist.ReduceOp.MAX)
    dist.broadcast(data, 1)


def behind_another_wrapper():
    original = dist.ProcessGroup.allreduce

    def allreduce(self, *args):
        ones()
        return original(self, *args)

    dist.ProcessGroup.allreduce = allreduce
    start()
    dist.all_reduce(ones(), dist.ReduceOp.MAX)
    dist.broadcast(ones(), 0)


def beside_another_hook():
    """The user's own pre-hook makes a tensor, which needs the key that our shortcut hides."""
    start()
    for with_hook in (False, True):
        if with_hook and hasattr(dist.group.WORLD, "register_pre_hook"):
            dist.group.WORLD.register_pre_hook(1, lambda _: ones())
        data = ones() * my_rank()
        dist.all_reduce(data, dist.ReduceOp.MAX)
        dist.broadcast(data, 1)
        assert data.tolist() == [1] * 4
    if hasattr(dist.group.WORLD, "register_pre_hook"):
        dist.group.WORLD.unregister_pre_hook(1)
