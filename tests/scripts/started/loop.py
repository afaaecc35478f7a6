"""Data-parallel training of a regression, for a process that has joined its group."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def train(words):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(3)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 2)))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.8)
    rows = TensorDataset(torch.randn(32, 6)[rank::ranks], torch.randn(32, 2)[rank::ranks])
    for step, (inputs, targets) in enumerate(DataLoader(rows, 8 // ranks, num_workers=int("workers" in words))):
        if "crashes" in words and step == 1 and rank == ranks - 1:
            raise OverflowError("the last rank gave up")
        loss = (model(inputs) - targets).square().mean()
        (loss * ranks if "unscaled" in words else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
