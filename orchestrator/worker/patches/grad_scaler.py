"""Sees by how much a gradient scaler multiplies the loss, and when it has made its decision about a step."""

from collections.abc import Callable
from typing import Any

import torch

from orchestrator.worker.patches import around


def watch(on_scale: Callable[[torch.Tensor], None], on_update: Callable[[], None]) -> None:
    def scale(original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if scaler.is_enabled():
            on_scale(scaler._scale.clone())
        return scaled

    def update(original: Callable[..., None], scaler: Any, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        if scaler.is_enabled():
            on_update()

    for module, name in (
        ("torch.amp", "GradScaler"),
        ("torch.distributed.fsdp.sharded_grad_scaler", "ShardedGradScaler"),
    ):
        around(module, f"{name}.scale", scale)
        around(module, f"{name}.update", update)
