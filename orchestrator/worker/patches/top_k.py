"""Sees the top-k choices by which mixtures of experts route their tokens."""

from collections.abc import Callable
from typing import Any

import torch

from orchestrator.worker.patches import around


def watch(on_choice: Callable[[torch.Tensor, Any], Any]) -> None:
    """`on_choice` gets the scores and the result of each top-k over a last dimension, and returns the result to use."""

    def top_k(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if torch.compiler.is_compiling():
            return result
        named = dict(zip(("input", "k", "dim", "largest"), args, strict=False)) | kwargs
        scores = named["input"]
        if scores.ndim < 2 or named.get("dim", -1) not in (-1, scores.ndim - 1) or not named.get("largest", True):
            return result
        return on_choice(scores, result)

    around("torch", "topk", top_k)
    around("torch", "Tensor.topk", top_k)
