"""Tells torch's checkpoint code's own optimizer steps, which only create state, from steps of training."""

from collections.abc import Callable
from typing import Any

from orchestrator.worker.patches import around


def watch() -> Callable[[], bool]:
    """Returns a function that says whether such a step is under way."""
    under_way: list[None] = []

    def create(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        under_way.append(None)
        try:
            original(*args, **kwargs)
        finally:
            under_way.pop()

    around("torch.distributed.checkpoint.state_dict", "_init_optim_state", create)
    return lambda: bool(under_way)
