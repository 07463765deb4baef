"""Lightning."""

import lightning
import torch
from planted import hang_in_rank_1


class Model(lightning.LightningModule):
    def __init__(self, hangs):
        super().__init__()
        self.layer, self.hangs = torch.nn.Linear(8, 1), hangs

    def training_step(self, batch, number):
        hang_in_rank_1(self.hangs and number == 2)
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(strategy, hangs=True):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **quiet
    )
    trainer.fit(Model(hangs), torch.utils.data.DataLoader(torch.ones(16, 8), batch_size=2))


if __name__ == "__main__":
    fit("ddp")
