"""One rank of the small job that `ncclwatch doctor` runs."""

import sys

import torch
import torch.distributed as dist

backend, store, size, rank = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
if backend == "nccl":
    torch.cuda.set_device(rank)
dist.init_process_group(backend, f"file://{store}", world_size=size, rank=rank)
total = torch.ones(1024, device="cuda" if backend == "nccl" else "cpu")
dist.all_reduce(total)
if not (total == size).all():
    raise ArithmeticError("the all-reduce gave a wrong sum")
dist.destroy_process_group()
