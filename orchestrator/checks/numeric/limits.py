"""How large a difference each level allows, for every tensor at every step."""

from dataclasses import dataclass

import torch

from orchestrator.checks.numeric.distance import Comparison, Distance
from orchestrator.config.schema import Sqnr

# Sketches are summed in fp32, in an order that depends on the layout.
RESOLUTION = 1e-6


@dataclass(frozen=True)
class Limits:
    """Bounds on `Distance.error`, by quantity. An infinite one means that the tensor is not judged at that step."""

    error: dict[str, torch.Tensor]
    scale: dict[str, torch.Tensor]  # by step: on one factor fitted over all tensors
    scale_weights: dict[str, torch.Tensor]
    bits: bool = False  # whether bits must be equal too


def fitted_scale(distance: Distance, weights: torch.Tensor) -> torch.Tensor:
    """By step, the one factor that best turns the baseline's tensors into the other run's."""
    weights = weights.where(distance.compared & weights.isfinite(), 0.0)
    total = (weights * distance.norm**2).sum(1)
    return ((weights * distance.dot).sum(1) / total).where(total > 0, 1.0)


def zero_gradient(comparison: Comparison) -> torch.Tensor:
    """Tensors whose true gradient is zero, such as a key's bias, hold rounding alone, and look nothing alike
    in two correct runs. They are far smaller than any other."""
    gradient = comparison["gradient"]
    sizes = torch.tensor([max(1, torch.Size(found.shape).numel()) for found in comparison.ours.parameters.values()])
    typical = gradient.norm.amax(0) / sizes.sqrt()
    return gradient.compared.any(0) & (typical < 1e-4 * typical[typical > 0].nanmedian())


def resolution(distance: Distance) -> torch.Tensor:
    return RESOLUTION * distance.sketched_norm


def exact_limits(comparison: Comparison) -> Limits:
    return Limits({quantity: resolution(found) for quantity, found in comparison.distances.items()}, {}, {}, bits=True)


def approximate_limits(comparison: Comparison, sqnr: Sqnr) -> Limits:
    def allowed(quantity: str, decibels: float) -> torch.Tensor:
        return comparison[quantity].norm * 10 ** (-decibels / 20)

    rounding_only = zero_gradient(comparison)
    error = {quantity: allowed(quantity, sqnr.outputs) for quantity in ("output", "module")}
    for quantity in ("gradient", "clipping"):
        error[quantity] = allowed(quantity, sqnr.gradients).where(~rounding_only, torch.inf)
        error[quantity][1:] = torch.inf  # once the weights have drifted apart, gradients say little
    # A tensor that starts at zero is all update, and Adam blows the smallest errors up there.
    all_update = rounding_only | (comparison["weights"].norm == 0)
    error["final"] = allowed("final", sqnr.weights).where(~all_update, torch.inf)
    same_dtypes = all(
        comparison.theirs.parameters.get(name, found).dtype == found.dtype
        for name, found in comparison.ours.parameters.items()
    )
    error["weights"] = resolution(comparison["weights"]) if same_dtypes else allowed("weights", 40)
    error["update"] = torch.full_like(comparison["update"].norm, torch.inf)
    return Limits(error, {}, {})
