"""A small network whose ranks split plain tensors among themselves: `sharded_by_hand.py WAY`."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.distributed.optim import ZeroRedundancyOptimizer

way = sys.argv[1]
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank if way == "unseeded" else 0)
model = nn.Sequential(nn.Linear(8, 12, bias=False), nn.GELU(), nn.Linear(12, 4, bias=False))
first, last = model[0], model[2]
splits_tensors = way in ("columns", "uneven_columns")
if splits_tensors:
    own = torch.arange(12).tensor_split([5 if way == "uneven_columns" else 6])[rank]
    first.weight, last.weight = nn.Parameter(first.weight[own]), nn.Parameter(last.weight[:, own])
if way == "main_grad":
    for weight in model.parameters():
        weight.main_grad = torch.zeros_like(weight)

weights = list(model.parameters())
flat_shard = nn.utils.parameters_to_vector(weights).detach().chunk(ranks)[rank].clone().requires_grad_()
if way == "torch_zero":
    optimizer = ZeroRedundancyOptimizer(weights, torch.optim.AdamW, lr=1e-2)
else:
    held = {"flat_shards": [flat_shard], "own_tensors": weights[rank::ranks]}.get(way, weights)
    optimizer = torch.optim.AdamW(held, lr=1e-2)

data = torch.Generator().manual_seed(1)
for _ in range(3):
    inputs, targets = torch.randn(8, 8, generator=data), torch.randn(8, 4, generator=data)
    if splits_tensors:
        (nn.functional.mse_loss(all_reduce(model(inputs)), targets) / ranks).backward()
    else:
        nn.functional.mse_loss(model(inputs[rank::ranks]), targets[rank::ranks]).backward()
        for weight in weights:
            dist.all_reduce(weight.grad.div_(ranks))
    flat_shard.grad = nn.utils.parameters_to_vector([weight.grad for weight in weights]).chunk(ranks)[rank]
    optimizer.step()
    model.zero_grad()
    if way == "flat_shards":
        shards = [torch.empty_like(flat_shard) for _ in range(ranks)]
        dist.all_gather(shards, flat_shard.detach())
        nn.utils.vector_to_parameters(torch.cat(shards), weights)
    if way == "own_tensors":
        for index, weight in enumerate(weights):
            dist.broadcast(weight.data, index % ranks)
