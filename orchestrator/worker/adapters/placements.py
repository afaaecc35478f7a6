"""Asks DTensor's own placements which indices a rank holds, so strided and uneven shards come out right."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from orchestrator.worker.patches import find


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, and all of any other tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_indices(shape: tuple[int, ...], dim: int, axes: tuple[tuple[Any, int, int], ...]) -> torch.Tensor:
    """`axes` holds, for each axis of the mesh, the placement, the number of ranks and this rank's index."""
    find("torch.distributed.tensor", "Shard._split_tensor")
    indices = torch.arange(shape[dim], device="cpu").view([-1 if other == dim else 1 for other in range(len(shape))])
    for placement, size, index in axes:
        if not (placement.is_replicate() or placement.is_partial()) and placement.dim % len(shape) == dim:
            indices = placement._split_tensor(indices, size, with_padding=False)[0][index]
    return indices.flatten()
