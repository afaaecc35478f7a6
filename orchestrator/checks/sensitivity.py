"""What a pass is worth: the smallest errors in a gradient that could not have passed."""

import torch

from orchestrator.checks.evidence import Evidence
from orchestrator.checks.numeric.limits import fitted_scale, zero_gradient
from orchestrator.checks.verdict import Sensitivity, percent

_SKETCH_ERROR = 1.15  # five standard deviations of a sketch's estimate
WEAK = 0.01


def caught_errors(evidence: Evidence) -> torch.Tensor:
    """By step and tensor, the relative error in a gradient that could not have passed; NaN where none is judged."""
    gradient, limit = evidence.comparison["gradient"], evidence.limits.error["gradient"]
    judged = gradient.compared & (gradient.norm > 0) & limit.isfinite() & ~zero_gradient(evidence.comparison)
    # An error could hide behind the difference that is already there.
    return (_SKETCH_ERROR * (limit + gradient.error) / gradient.norm).where(judged, torch.nan)


def find_sensitivity(evidence: Evidence) -> Sensitivity | None:
    gradient, limits, caught = evidence.comparison["gradient"], evidence.limits, caught_errors(evidence)
    judged = ~caught.isnan()
    if not judged[0].any():
        return None
    left_out = tuple(
        name for name, zero in zip(gradient.names, zero_gradient(evidence.comparison), strict=True) if zero
    )
    if limits.bits:
        return Sensitivity(0.0, 0.0, 0.0, 0.0, (), "any changed bit in a gradient would have been caught", weak=False)
    first = caught[0][judged[0]]
    worst, median, scale, overall = (
        float(first.max()),
        float(first.median()),
        float(first.min()),
        float(caught[judged].max()),
    )
    if "gradient" in limits.scale:
        present = (fitted_scale(gradient, limits.scale_weights["gradient"])[0] - 1).abs()
        scale = min(scale, float(limits.scale["gradient"][0] + present))
    statement = f"a gradient error above {percent(worst)} in any tensor would have been caught at step 1"
    if judged[1:].any():
        statement += f", and one above {percent(overall)} at any step"
    if worst > WEAK:
        statement += (
            f"; at step 1, {percent(median)} in the median tensor, and {percent(scale)} in a factor on all of them"
        )
    return Sensitivity(worst, median, scale, overall, left_out, statement, weak=worst > WEAK)
