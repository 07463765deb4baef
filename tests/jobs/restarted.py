"""For torchrun with one restart: the first attempt hangs, and the second ends well."""

import os
from datetime import timedelta

import torch.distributed as dist

from tests.jobs.common import ones, start, wait_for_sidecar
from tests.jobs.hangs import sleep_for_ever

if __name__ == "__main__":
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    # Under the same group name, Gloo can read the first attempt's addresses from the store.
    dist.distributed_c10d._world.group_count = attempt
    start()
    wait_for_sidecar()
    dist.barrier()
    if attempt == 0:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=6))
        if dist.get_rank() == 1:
            sleep_for_ever()
    dist.all_reduce(ones())
    dist.destroy_process_group()
