"""A ReLU network in which one input of the ReLU lies a hair above or below zero at step 2.

Usage: on_a_kink.py above|below [wrong]. With `wrong`, one gradient is 3% too large from step 3.
"""

import sys

import torch
from torch import nn

HAIR = {"above": 1e-12, "below": -1e-12}[sys.argv[1]]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.act, self.last = nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)
        self.on_the_kink = False

    def forward(self, rows):
        hidden = self.first(rows)
        chosen = torch.zeros_like(hidden)
        chosen[0, 0] = self.on_the_kink
        return self.last(self.act(hidden - chosen * hidden.detach() + chosen * HAIR))


torch.manual_seed(0)
model = Network()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for step in range(1, 7):
    model.on_the_kink = step == 2
    nn.functional.mse_loss(model(torch.randn(8, 16)), torch.randn(8, 4)).backward()
    if "wrong" in sys.argv and step >= 3:
        model.last.weight.grad *= 1.03
    optimizer.step()
    optimizer.zero_grad()
