"""Limits that are measured: how far runs of the baseline move when only their rounding changes."""

from dataclasses import dataclass

import torch

from orchestrator.checks.distance import Comparison, Distance, compare
from orchestrator.checks.limits import Limits, fitted_scale, resolution
from orchestrator.record.run import Run

_QUANTITIES = ("output", "module", "routing", "gradient", "clipping", "update")


@dataclass(frozen=True)
class Sample:
    kind: str
    run: Run
    comparison: Comparison


def measure_noise(baseline: Run, runs: list[Run]) -> list[Sample]:
    return [Sample(run.spec["noise"]["kind"], run, compare(baseline, run)) for run in runs]


def default_margin(precision: str) -> float:
    return 10.0 if precision == "fp32" else 3.0


def unrepeatable(samples: list[Sample]) -> str | None:
    """Noise that comes from other weights or other data is not rounding, and would excuse anything."""
    for sample in samples:
        weights = sample.comparison["weights"]
        if not (weights.compared & weights.same_bits).all():
            return "starts from other weights"
        if sample.comparison.batch:
            return f"sees another batch at step {sample.comparison.batch.step}"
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


def rounding_limits(comparison: Comparison, samples: list[Sample], margin: float, tie: int | None = None) -> Limits:
    steps = comparison.steps
    error, scale, scale_weights = {"weights": resolution(comparison["weights"])}, {}, {}
    for quantity in _QUANTITIES:
        distance = comparison[quantity]
        measured = _largest([sample.comparison[quantity].error[:steps] for sample in samples], samples, tie)
        noise = _noise(distance, measured)
        error[quantity] = margin * noise + resolution(distance)
    return Limits(error, scale, scale_weights)


def series_noise(baseline: Run, samples: list[Sample], field: str, tie: int | None) -> float:
    """The largest difference in a logged series."""
    ours = torch.tensor(getattr(baseline, field), dtype=torch.float64)
    found = [(torch.tensor(getattr(sample.run, field), dtype=torch.float64) - ours).abs() for sample in samples]
    return float(_largest(found, samples, tie).max()) if samples and len(ours) else 0.0


def first_tie(comparison: Comparison, limits: Limits) -> tuple[int, str] | None:
    """Where a router first chose otherwise, if its scores agreed within rounding there: that can only be a tie."""
    routing = comparison["routing"]
    for step, column in (routing.compared & ~routing.same_bits).nonzero()[:1].tolist():
        if routing.error[step, column] <= limits.error["routing"][step, column]:
            return step + 1, routing.names[column].partition(" ")[0]
    return None
