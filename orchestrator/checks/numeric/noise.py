"""Limits that are measured: how far runs of the baseline move when only their rounding changes."""

from dataclasses import dataclass

import torch

from orchestrator.checks.numeric.distance import PARAMETER_QUANTITIES, Comparison, Distance, compare
from orchestrator.checks.numeric.limits import RESOLUTION, Limits, fitted_scale, resolution
from orchestrator.record.run import Run

_QUANTITIES = ("output", "module", "routing", "gradient", "clipping", "update")
# Noise runs stand in for fp32's sums less closely than for the single roundings of narrower types.
MARGINS = {"fp32": 8.0, "fp16": 4.0, "bf16": 4.0}
UNITS = {"fp32": 2.0**-23, "fp16": 2.0**-10, "bf16": 2.0**-7}
# A vector's noise rests on few elements, and some kernels sum its gradient over all tokens in low precision.
_VECTOR_MARGIN = 2.0
# The part of a typical tensor's noise that is taken to be common to all tensors, at the least.
_COMMON_PART = 0.2


@dataclass(frozen=True)
class Sample:
    kind: str
    origin: Run  # of which it is a noise run
    run: Run
    comparison: Comparison


def measure_noise(baseline: Run, runs: list[Run]) -> list[Sample]:
    return [Sample(run.spec["noise"]["kind"], baseline, run, compare(baseline, run)) for run in runs]


def unrepeatable(samples: list[Sample], unit: float) -> str | None:
    """Noise that comes from other weights, data or random numbers is not rounding, and would excuse anything."""
    for sample in samples:
        baseline = sample.origin
        weights, gradient = sample.comparison["weights"], sample.comparison["gradient"]
        if not (weights.compared & weights.same_bits).all():
            return "starts from other weights"
        if sample.kind == "repeat" and sample.comparison.batch:  # a recurrent state is an input too
            return f"sees another batch at step {sample.comparison.batch.step}"
        if sample.run.steps != baseline.steps:
            return f"takes {sample.run.steps} steps instead of {baseline.steps}"
        if sample.kind == "repeat" and gradient.error.any():
            if sample.run.observed[0]["random_draws"] != baseline.observed[0]["random_draws"]:
                return f"draws other random numbers in {baseline.first_random_draw}"
            # A kernel that is not deterministic moves a gradient by a few roundings, and only that.
            judged = gradient.compared & (gradient.norm > 0)
            typical = gradient.relative.where(judged, torch.nan).nanmedian(1).values.nan_to_num(0.0)
            for step in typical.nonzero()[:1, 0].tolist():
                if typical[step] > min(1e4 * unit, 0.25):
                    return f"gets gradients that are {typical[step]:.1%} off at step {step + 1}"
    return None


def _largest(values: list[torch.Tensor], samples: list[Sample], tie: int | None) -> torch.Tensor:
    """The run that flips routing ties counts only from the step at which the pair had such a tie."""
    counted = []
    for value, sample in zip(values, samples, strict=True):
        value = value.nan_to_num(0.0, posinf=0.0)
        if sample.kind == "ties":
            value[: tie - 1 if tie else None] = 0
        counted.append(value)
    return torch.stack(counted).amax(0)


def _noise(distance: Distance, measured: torch.Tensor) -> torch.Tensor:
    """A few runs can underestimate one tensor's noise by luck, so none gets less than is typical at its step,
    nor less than it had at an earlier one."""
    relative = (measured / distance.norm).where(distance.norm > 0, torch.nan)
    typical = relative.nanmedian(dim=1, keepdim=True).values.nan_to_num(0.0) if distance.names else relative
    pooled = torch.maximum(relative.nan_to_num(0.0), typical).cummax(0).values
    return torch.maximum(measured, pooled * distance.norm)


def _scale_noise(
    distances: list[Distance], weights: torch.Tensor, samples: list[Sample], tie: int | None
) -> torch.Tensor:
    found = [(fitted_scale(distance, weights) - 1).abs() for distance in distances]
    return _largest(found, samples, tie).cummax(0).values


def rounding_limits(
    comparison: Comparison, samples: list[Sample], *, margin: float, unit: float, tie: int | None = None
) -> Limits:
    """`unit` is one unit of rounding in the precision that the runs compute in."""
    vectors = torch.tensor([len(found["shape"]) < 2 for found in comparison.ours["parameters"].values()])
    error, scale, scale_weights = {"weights": resolution(comparison["weights"])}, {}, {}
    for quantity in _QUANTITIES:
        distance = comparison[quantity]
        others = [sample.comparison[quantity].like(distance) for sample in samples]
        noise = _noise(distance, _largest([other.error for other in others], samples, tie))
        wider = torch.where(vectors, _VECTOR_MARGIN, 1.0) if quantity in PARAMETER_QUANTITIES else 1.0
        error[quantity] = margin * wider * noise + resolution(distance)
        if quantity in ("gradient", "clipping"):
            # One factor on every gradient stands out of the noise long before any single tensor does.
            # A layout may round the loss's divisor, which no noise run does: hence the unit.
            scale_weights[quantity] = error[quantity] ** -2
            typical = (noise / distance.norm).nanmedian(1).values.nan_to_num(0.0)
            measured = _scale_noise(others, scale_weights[quantity], samples, tie)
            scale[quantity] = margin * torch.maximum(measured, _COMMON_PART * typical) + max(unit, 2 * RESOLUTION)
    return Limits(error, scale, scale_weights)


def series_noise(samples: list[Sample], field: str, tie: int | None) -> float:
    """The largest difference in a logged series."""
    series = [[getattr(run, field) for run in (sample.origin, sample.run)] for sample in samples]
    if not (series and all(ours and len(ours) == len(theirs) for ours, theirs in series)):
        return 0.0
    found = [torch.tensor(both, dtype=torch.float64).diff(dim=0)[0].abs() for both in series]
    return float(_largest(found, samples, tie).max())


def first_tie(comparison: Comparison, limits: Limits) -> tuple[int, str] | None:
    """Where a router first chose otherwise, if its scores agreed within rounding there: that can only be a tie."""
    routing = comparison["routing"]
    for step, column in (routing.compared & ~routing.same_bits).nonzero()[:1].tolist():
        if routing.error[step, column] <= limits.error["routing"][step, column]:
            return step + 1, routing.names[column].partition(" ")[0]
    return None
