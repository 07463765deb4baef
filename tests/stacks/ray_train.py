"""Ray Train."""

import os

import ray
import torch
import torch.distributed as dist
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer

import ncclwatch


def train():
    from planted import hang_in_rank_1

    for step in range(3):
        hang_in_rank_1(step == 2)
        dist.all_reduce(torch.ones(4))


environment = ncclwatch.ray_env(env_vars={"PYTHONPATH": os.path.dirname(__file__)})
ray.init(address="local", num_cpus=3, include_dashboard=False, runtime_env=environment)
TorchTrainer(
    train,
    scaling_config=ScalingConfig(num_workers=2),
    torch_config=TorchConfig(backend="gloo"),
    run_config=RunConfig(storage_path=os.path.abspath("results")),
).fit()
