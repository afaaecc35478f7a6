"""Trains on GPUs with Lightning's Trainer or with Fabric: `lit.py trainer|fabric STRATEGY DEVICES [WORDS]`."""

import sys

import torch
from lightning import Fabric, LightningModule, Trainer
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

HOW, STRATEGY, DEVICES, *WORDS = sys.argv[1:]


def network():
    torch.manual_seed(2)
    return nn.Sequential(nn.Linear(5, 10), nn.SiLU(), nn.Linear(10, 3))


def batches(rank, ranks):
    torch.manual_seed(4)
    rows = TensorDataset(torch.randn(24, 5), torch.randn(24, 3))
    return DataLoader(rows, 8 // ranks, sampler=DistributedSampler(rows, ranks, rank, shuffle="shuffles" in WORDS))


class Regression(LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()

    def training_step(self, batch, index):
        return mse_loss(self.network(batch[0]), batch[1])

    def train_dataloader(self):
        return batches(self.global_rank, self.trainer.world_size)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)


def with_fabric():
    fabric = Fabric(accelerator="cuda", strategy=STRATEGY, devices=DEVICES)
    if "was_launched" not in WORDS:
        fabric.launch()
    model = fabric.setup_module(network())
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), 0.05, momentum=0.9))
    for inputs, targets in batches(fabric.global_rank, fabric.world_size):
        fabric.backward(mse_loss(model(inputs), targets))
        optimizer.step()
        optimizer.zero_grad()


def with_trainer():
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    Trainer(accelerator="gpu", strategy=STRATEGY, devices=DEVICES, max_epochs=1, **quiet).fit(Regression())


if __name__ == "__main__":
    with_fabric() if HOW == "fabric" else with_trainer()
