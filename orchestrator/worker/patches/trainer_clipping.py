"""Sees the Trainer clip gradients of which only some are sharded. transformers 5.17 does that by hand."""

import math
from collections.abc import Callable
from typing import Any

from orchestrator.worker.patches import around, find
from orchestrator.worker.patches.imports import when_imported

_MODULE = "transformers.trainer"
_METHOD = "_mixed_mesh_grad_norm"


def watch(on_clip: Callable[[], None]) -> None:
    def clip(original: Callable[..., Any], trainer: Any, model: Any, max_norm: float) -> Any:
        if max_norm != math.inf:  # which only asks for the norm
            on_clip()
        return original(trainer, model, max_norm)

    def patch() -> None:
        if hasattr(find(_MODULE, "Trainer"), _METHOD):
            around(_MODULE, f"Trainer.{_METHOD}", clip)

    when_imported(_MODULE, patch)
