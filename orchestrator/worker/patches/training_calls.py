"""Sees backward, clipping and optimizer steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from orchestrator.worker.patches import around, state_creation

# accelerate and the Trainer take the norm themselves and then call `clip_grads_with_norm_`.
_CLIP_FUNCTIONS = (
    ("torch.nn.utils", "clip_grad_norm_"),
    ("torch.nn.utils", "clip_grad_value_"),
    ("torch.nn.utils", "clip_grads_with_norm_"),
    ("torch.nn.utils.clip_grad", "clip_grad_norm_"),
    ("torch.nn.utils.clip_grad", "clip_grad_value_"),
    ("torch.distributed.fsdp", "FullyShardedDataParallel.clip_grad_norm_"),
)


def watch(
    *,
    on_backward: Callable[[torch.Tensor], None],
    on_clip: Callable[[str], None],
    before_step: Callable[[torch.optim.Optimizer], None],
    after_step: Callable[[torch.optim.Optimizer], None],
) -> None:
    def backward(original: Callable[..., None], loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        on_backward(loss)
        original(loss, *args, **kwargs)

    def clip(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        on_clip("value" if "value" in original.__name__ else "norm")
        return original(*args, **kwargs)

    around("torch", "Tensor.backward", backward)
    for module, name in _CLIP_FUNCTIONS:
        around(module, name, clip)
    creating_state = state_creation.watch()
    register_optimizer_step_pre_hook(lambda optimizer, *_: None if creating_state() else before_step(optimizer))
    register_optimizer_step_post_hook(lambda optimizer, *_: None if creating_state() else after_step(optimizer))
