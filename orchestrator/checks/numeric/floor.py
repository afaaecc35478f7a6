"""The limits that a pair is held to before its noise has been measured. Agreement within them needs no noise runs."""

from orchestrator.checks.numeric.distance import Comparison
from orchestrator.checks.numeric.limits import Limits, resolution, zero_gradient
from orchestrator.checks.numeric.noise import Sample, rounding_limits


def floor_limits(comparison: Comparison, first_step_noise: list[Sample], *, margin: float, unit: float) -> Limits:
    """The sketches' own resolution. Steps that begin from equal weights may also differ as much as a first step."""
    floor = {quantity: resolution(distance) for quantity, distance in comparison.distances.items()}
    if first_step_noise:
        measured, shares = rounding_limits(comparison, first_step_noise, margin=margin, unit=unit).error, {}
        for quantity in measured.keys() - {"weights"}:
            share = (measured[quantity][0] - floor[quantity][0]) / comparison[quantity].norm[0]
            shares[quantity] = share.where(share.isfinite(), share[share.isfinite()].nanmedian()).nan_to_num(0.0)
        # Their optimizers are given equal gradients, unless a gradient is nothing but rounding.
        shares["update"] = shares["update"].where(zero_gradient(comparison), shares["clipping"])
        floor |= {quantity: floor[quantity] + share * comparison[quantity].norm for quantity, share in shares.items()}
    return Limits(floor, {}, {}, at_floor=True)
