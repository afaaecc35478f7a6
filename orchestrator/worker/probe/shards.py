"""Which elements of the whole tensor a rank holds, and their summary."""

import functools
import hashlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from orchestrator.worker.adapters.adapter import Share, Stretch
from orchestrator.worker.adapters.float8_layers import high_precision
from orchestrator.worker.adapters.placements import local_indices
from orchestrator.worker.probe.sketch import Summary, block_size

Span = tuple[int, int, int]  # along one dimension: local start, global start, length


@dataclass(frozen=True)
class Region:
    spans: tuple[tuple[Span, ...], ...]  # for each dimension
    term: tuple[int, ...] = ()  # which term this is, where the whole tensor is a sum over ranks
    terms: int = 1
    scale: float = 1.0


@dataclass(frozen=True)
class Part:
    summary: Summary
    region: int  # equal on ranks that are replicas of each other
    share: float  # of the whole tensor
    is_term: bool = False  # of a sum over ranks. The squares of terms do not add up to those of the tensor


def _spans(indices: torch.Tensor) -> tuple[Span, ...]:
    starts = [0, *((indices.diff() != 1).nonzero()[:, 0] + 1).tolist()] if len(indices) else []
    return tuple(
        (start, int(indices[start]), end - start) for start, end in itertools.pairwise([*starts, len(indices)])
    )


@functools.cache
def _region(shape: tuple[int, ...], axes: tuple[tuple[Any, int, int], ...]) -> Region:
    partial = [(placement, size, index) for placement, size, index in axes if placement.is_partial()]
    return Region(
        spans=tuple(_spans(local_indices(shape, dim, axes)) for dim in range(len(shape))),
        term=tuple(index for _, _, index in partial),
        terms=math.prod(size for _, size, _ in partial),
        scale=math.prod(1 / size for placement, size, _ in partial if placement.reduce_op == "avg"),
    )


def _pieces(local: torch.Tensor, shape: tuple[int, ...], region: Region) -> Iterator[tuple[int, torch.Tensor]]:
    """Stretches of the whole flattened tensor, a few rows at a time, with zeros where other ranks' columns are."""
    width = math.prod(shape[1:])
    step = max(1, 4 * block_size(local.device) // max(1, width))
    for local_start, global_start, length in region.spans[0]:
        for done in range(0, length, step):
            rows = local[local_start + done : local_start + min(done + step, length)]
            if rows.shape[1:] != shape[1:]:
                whole = rows.new_zeros((len(rows), *shape[1:]))
                for box in itertools.product(*region.spans[1:]):
                    source = tuple(slice(start, start + size) for start, _, size in box)
                    target = tuple(slice(start, start + size) for _, start, size in box)
                    whole[(slice(None), *target)] = rows[(slice(None), *source)]
                rows = whole
            yield (global_start + done) * width, rows.contiguous().view(-1)


def _summarise_stretch(stretch: Stretch, *, hashed: bool) -> Part:
    summary, count = Summary.empty(stretch.values.device), stretch.values.numel()
    summary.add(stretch.offset, stretch.values.detach().flatten(), hashed=hashed)
    return Part(summary, _identify((stretch.offset, count)), count / stretch.whole)


def _identify(region: object) -> int:
    """A number above 0, wide enough that no two regions among thousands of ranks share it."""
    return int.from_bytes(hashlib.blake2b(repr(region).encode(), digest_size=7).digest(), "big") + 1


def mesh_axes(tensor: torch.Tensor) -> tuple[tuple[Any, int, int], ...]:
    """For each axis of the tensor's mesh: its placement, the number of ranks, and this rank's index."""
    if not isinstance(tensor, DTensor):
        return ()
    mesh = tensor.device_mesh
    return tuple(zip(tensor.placements, mesh.shape, mesh.get_coordinate() or (), strict=True))


def summarise(tensor: Share, *, hashed: bool) -> Part:
    if isinstance(tensor, Stretch):
        return _summarise_stretch(tensor, hashed=hashed)
    shape = tuple(tensor.shape) or (1,)
    local, axes = tensor.detach(), mesh_axes(tensor)
    if isinstance(local, DTensor):
        local = local.to_local()
    local = torch.atleast_1d(local.to_dense() if local.is_sparse else high_precision(local))
    region = _region(shape, axes)
    expected = tuple(sum(length for *_, length in spans) for spans in region.spans)
    if local.numel() != math.prod(expected):
        raise RuntimeError(f"twinrun cannot place a shard of shape {tuple(local.shape)} in a tensor {shape} on {axes}.")
    summary = Summary.empty(local.device)
    for offset, flat in _pieces(local, shape, region) if local.numel() else ():
        summary.add(offset, flat, hashed=hashed)
    summary.sketch *= region.scale
    share = local.numel() / max(1, math.prod(shape)) / region.terms
    return Part(summary, _identify((region.spans, region.term)), share, is_term=region.terms > 1)
