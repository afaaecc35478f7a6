"""`networks.py` with one fault that only trained weights bring out: `planted_network.py [its arguments] FAULT`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from benchmarks.faults import networks
from benchmarks.faults.planting import around, fault, train_with_fault


@fault
def confident_rows_lose_their_gradient(optimizer: torch.optim.Optimizer) -> None:
    def skip_easy_rows(loss: Callable[..., Any], logits: torch.Tensor, labels: torch.Tensor) -> Any:
        is_hard = logits.detach().softmax(1).gather(1, labels[:, None]) < 0.8
        logits.register_hook(lambda gradient: gradient * is_hard)
        return loss(logits, labels)

    around(torch.nn.functional, "cross_entropy", skip_easy_rows)


@fault
def grown_logits_saturate(optimizer: torch.optim.Optimizer) -> None:
    def saturated(loss: Callable[..., Any], logits: torch.Tensor, labels: torch.Tensor) -> Any:
        return loss(logits + (logits.clamp(-4, 4) - logits).detach(), labels)

    around(torch.nn.functional, "cross_entropy", saturated)


@fault
def grown_weights_are_capped(optimizer: torch.optim.Optimizer) -> None:
    weight = optimizer.param_groups[0]["params"][-2]
    cap = 1.5 * float(weight.detach().abs().max())
    optimizer.register_step_post_hook(lambda *_: weight.data.clamp_(-cap, cap))


if __name__ == "__main__":
    train_with_fault(networks, "build_optimizer")
