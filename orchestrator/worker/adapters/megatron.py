"""Megatron, which is only recognised. It keeps gradients beside the parameters, and splits plain tensors."""

import torch

from orchestrator.worker.adapters.adapter import Adapter


class Megatron(Adapter):
    def unreadable(self, root: torch.nn.Module) -> str | None:
        if any(hasattr(parameter, "main_grad") for parameter in root.parameters()):
            return "Megatron's gradient buffers (main_grad)"
        return None
