"""Leaves out of a step's file what can be worked out from the rest, which is almost half of it.

A tensor with fewer elements than a sketch has buckets leaves the last buckets empty. And clipping by the norm only
multiplies a gradient, so the sketch after it is the sketch before it times one factor.
"""

import torch

Tensors = dict[str, torch.Tensor]

_QUANTITIES = ("gradient", "clipping", "update")
# Sketches are summed in fp32, so two of one tensor differ by about this much. No check looks below 1e-6.
_ROUNDING = 2.5e-7


def _clipping_factors(gradient: torch.Tensor, clipped: torch.Tensor) -> torch.Tensor:
    """By row, the factor that turns one sketch into the other, or NaN where none does."""
    gradient, clipped = gradient.double(), clipped.double()
    factors = (gradient * clipped).sum(1) / (gradient * gradient).sum(1)
    rest = (clipped - factors[:, None] * gradient).norm(dim=1)
    return factors.where(rest <= _ROUNDING * clipped.norm(dim=1), torch.nan)


def _used_buckets(lengths: torch.Tensor, width: int) -> torch.Tensor:
    return torch.arange(width) < lengths[:, None]


def pack(tensors: Tensors) -> Tensors:
    packed = dict(tensors)
    sketches = {quantity: packed.pop(f"{quantity}.sketch") for quantity in _QUANTITIES}
    width = sketches["gradient"].shape[1]
    factors = _clipping_factors(sketches["gradient"], sketches["clipping"])
    sketches["clipping"] = sketches["clipping"].where(factors.isnan()[:, None], 0.0)
    for quantity, sketch in sketches.items():
        lengths = ((sketch != 0) * torch.arange(1, width + 1)).amax(1)
        packed[f"{quantity}.lengths"] = lengths
        packed[f"{quantity}.values"] = sketch[_used_buckets(lengths, width)]
    return packed | {"clipping.factor": factors, "buckets": torch.tensor([width])}


def unpack(packed: Tensors) -> Tensors:
    """The whole tables. A file that holds them already, as each of format 1 does, is left as it is."""
    if "buckets" not in packed:
        return packed
    tensors = dict(packed)
    width, factors = int(tensors.pop("buckets")), tensors.pop("clipping.factor")[:, None]
    for quantity in _QUANTITIES:
        values, lengths = tensors.pop(f"{quantity}.values"), tensors.pop(f"{quantity}.lengths")
        sketch = values.new_zeros(len(lengths), width)
        tensors[f"{quantity}.sketch"] = sketch.masked_scatter_(_used_buckets(lengths, width), values)
    multiples = (factors * tensors["gradient.sketch"]).float()
    tensors["clipping.sketch"] = tensors["clipping.sketch"].where(factors.isnan(), multiples)
    return tensors
