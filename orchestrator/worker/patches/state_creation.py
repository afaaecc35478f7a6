"""Tells torch's checkpoint code's own optimizer steps, which only create state, from steps of training."""

from collections.abc import Callable
from typing import Any

from orchestrator.worker.patches import around


def watch() -> Callable[[], bool]:
    """Returns a function that says whether such a step is under way."""
    under_way = False

    def create(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        nonlocal under_way
        before, under_way = under_way, True
        try:
            original(*args, **kwargs)
        finally:
            under_way = before

    around("torch.distributed.checkpoint.state_dict", "_init_optim_state", create)
    return lambda: under_way
