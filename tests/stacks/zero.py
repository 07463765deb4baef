"""ZeRO-3 under the `deepspeed` launcher."""

import deepspeed
import torch
from planted import hang_in_rank_1

deepspeed.init_distributed("gloo")
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))
config = {
    "train_micro_batch_size_per_gpu": 2,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
optimizer = torch.optim.AdamW(model.parameters())
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for step in range(3):
    hang_in_rank_1(step == 2)
    engine.backward(engine(torch.ones(2, 8)).sum())
    engine.step()
