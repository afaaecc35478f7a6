"""Data parallelism with whole replicas."""

from typing import TYPE_CHECKING

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from orchestrator.record.observed import ModelFacts
from orchestrator.worker.adapters.adapter import Adapter

if TYPE_CHECKING:
    from orchestrator.worker.model_view import ModelView


class Ddp(Adapter):
    def wrapped_field(self, module: torch.nn.Module) -> str | None:
        return "module" if isinstance(module, DistributedDataParallel | DataParallel) else None

    def describe(self, model: "ModelView", facts: ModelFacts) -> None:
        for module in model.root.modules():
            if isinstance(module, DistributedDataParallel):
                facts.replicate = module.process_group.size()

    def reduces_gradients(self, root: torch.nn.Module) -> bool:
        return isinstance(root, DistributedDataParallel) and bool(root.require_backward_grad_sync)
