"""Makes a noise run sum its gradient norm in float64.

torch's fp32 norm of a large tensor is off by far more than one unit of rounding, and by another amount for each
way of sharding it. Clipping passes that error on to every update, so the noise must include it.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from orchestrator.worker.patches import around


def _in_float64(
    is_on: Callable[[], bool],
    original: Callable[..., torch.Tensor],
    tensors: Iterable[torch.Tensor],
    norm_type: float = 2.0,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    plain = original(tensors, norm_type, *args, **kwargs)
    if not (tensors and is_on()):
        return plain
    norms = [torch.linalg.vector_norm(tensor.detach(), float(norm_type), dtype=torch.float64) for tensor in tensors]
    return torch.linalg.vector_norm(torch.stack(norms), float(norm_type)).to(plain.dtype)


def install(is_on: Callable[[], bool]) -> None:
    in_float64 = functools.partial(_in_float64, is_on)
    around("torch.nn.utils", "get_total_norm", in_float64)
    around("torch.nn.utils.clip_grad", "_get_total_norm", in_float64)
