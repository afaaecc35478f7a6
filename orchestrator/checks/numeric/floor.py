"""The limits that a baseline with no noise at all would get. Noise runs can only widen them."""

from orchestrator.checks.numeric.distance import Comparison
from orchestrator.checks.numeric.limits import Limits, bit_identical, resolution

# Where two runs round differently and still agree within the floor, measured limits come to at most about
# 20 resolutions for a gradient. For an update they come to 2, or to 1e-5 of it where the weights are small.
_GRADIENT_RESOLUTIONS = 50.0
_UPDATE_RESOLUTIONS = 2.0
_UPDATE_SHARE = 1e-4
# Runs with equal bits show nothing of how noise grows. This is the widest limit that leaves a step sharp, and a
# wider one would have brought a follow-up.
_JUST_SHARP = 7e-3


def floor_limits(comparison: Comparison) -> Limits:
    """The floor, with an estimate from above of the limits that noise runs would have given."""
    gradient, update = comparison["gradient"], comparison["update"]
    estimate = {
        "gradient": _GRADIENT_RESOLUTIONS * resolution(gradient),
        "update": _UPDATE_RESOLUTIONS * resolution(update) + _UPDATE_SHARE * update.norm,
    }
    if bit_identical(comparison):
        estimate["gradient"][1:] = _JUST_SHARP * gradient.norm[1:]
        estimate["update"] = resolution(update) + _JUST_SHARP * update.norm
    floor = {quantity: resolution(distance) for quantity, distance in comparison.distances.items()}
    return Limits(floor, {}, {}, estimate=estimate)
