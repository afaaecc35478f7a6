"""Sees backward, clipping and optimizer steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from orchestrator.worker.patches import around, state_creation, trainer_clipping

# accelerate and the Trainer take the norm themselves and then call `clip_grads_with_norm_`.
_CLIP_FUNCTIONS = (
    ("torch.nn.utils", "clip_grad_norm_"),
    ("torch.nn.utils", "clip_grad_value_"),
    ("torch.nn.utils", "clip_grads_with_norm_"),
    ("torch.nn.utils.clip_grad", "clip_grad_norm_"),
    ("torch.nn.utils.clip_grad", "clip_grad_value_"),
)


def watch(
    *,
    more_clip_functions: list[tuple[str, str]],
    on_backward: Callable[[list[torch.Tensor]], None],
    on_clip: Callable[[str], None],
    before_step: Callable[[torch.optim.Optimizer], None],
    after_step: Callable[[torch.optim.Optimizer], None],
) -> None:
    def backward(original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        on_backward([tensors] if isinstance(tensors, torch.Tensor) else list(tensors))
        original(tensors, *args, **kwargs)

    def clip(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        on_clip("value" if "value" in original.__name__ else "norm")
        return original(*args, **kwargs)

    def before(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A step that is given a closure has no gradients until it has called that."""
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return None if creating_state() else before_step(optimizer)

        def observed() -> Any:
            loss = closure()
            before_step(optimizer)
            return loss

        return args[:1], kwargs | {"closure": observed}

    around("torch.autograd", "backward", backward)
    for module, name in (*_CLIP_FUNCTIONS, *more_clip_functions):
        around(module, name, clip)
    trainer_clipping.watch(lambda: on_clip("norm"))
    creating_state = state_creation.watch()
    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(lambda optimizer, *_: None if creating_state() else after_step(optimizer))
