"""Lets FSDP1 and offloading run with no accelerator."""

from collections.abc import Callable
from typing import Any

import torch

from orchestrator.worker.patches import around


def _without_device_index(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """FSDP1 refuses the `cpu:0` that accelerate gives it."""
    original(*args, **kwargs | {"device_id": torch.device("cpu")})


def install() -> None:
    around("torch.distributed.fsdp", "FullyShardedDataParallel.__init__", _without_device_index)
    # Memory can be pinned only for an accelerator.
    around("torch.distributed.fsdp", "CPUOffloadPolicy.__init__", lambda original, self, *_, **__: original(self, pin_memory=False))
    around("torch", "Tensor.pin_memory", lambda original, tensor, *_, **__: tensor)
