"""The plain check: one logged number a step, through `torch.testing.assert_close`."""

import array
import dataclasses
import math
from collections.abc import Sequence

import torch

from orchestrator.checks.diagnosis import pictures
from orchestrator.checks.verdict import Check, Divergence, Quantity

USUAL_TOLERANCE = 0.02


def _are_close(ours: torch.Tensor, theirs: torch.Tensor, rtol: float, atol: float) -> bool:
    try:
        torch.testing.assert_close(theirs, ours, rtol=rtol, atol=atol)
    except AssertionError:
        return False
    return True


def as_tensor(values: Sequence[float]) -> torch.Tensor:
    """For a long list, several times faster than `torch.tensor`."""
    return torch.frombuffer(array.array("d", values), dtype=torch.float64)


def _first_not_finite(values: torch.Tensor) -> float:
    return min((~values.isfinite()).nonzero()[:1, 0].add(1).tolist(), default=math.inf)


def check_series(
    name: Quantity,
    baseline: Sequence[float],
    candidate: Sequence[float],
    *,
    rtol: float,
    atol: float,
    steps: list[int] | range = range(1, 2**62),
    rounding: torch.Tensor | None = None,
) -> Check:
    """`rounding` is how much of each difference may come from the digits that were logged."""
    if not baseline or not candidate:  # which `assert_close` alone would pass, as it would two infinities
        return Check(name, "not_checked", f"the {'candidate' if baseline else 'baseline'} logged none")
    shared = min(len(baseline), len(candidate))
    series = as_tensor(baseline), as_tensor(candidate)
    ours, theirs = (values[:shared] for values in series)
    tolerance = atol + rtol * ours.abs() + (0.0 if rounding is None else rounding)
    check = _judge(name, *series, (rtol, atol), steps, rounding)
    return dataclasses.replace(check, curve=pictures.curve(steps, ours, theirs, tolerance))


def _judge(
    name: Quantity,
    baseline: torch.Tensor,
    candidate: torch.Tensor,
    tolerance: tuple[float, float],
    steps: Sequence[int],
    rounding: torch.Tensor | None,
) -> Check:
    rtol, atol = tolerance
    broken = _first_not_finite(baseline), _first_not_finite(candidate)
    shared = min(len(baseline), len(candidate))
    sound = int(min(shared, min(broken) - 1))
    ours, theirs = baseline[:sound], candidate[:sound]
    largest = float((theirs - ours).abs().max()) if sound else math.nan
    if rounding is not None:
        slack = rounding[:sound] * (1 + 1e-9)
        theirs = ours + ((theirs - ours).abs() - slack).clamp(min=0)
    whole = sound == len(baseline) == len(candidate)
    usual = whole and _are_close(ours, theirs, USUAL_TOLERANCE, USUAL_TOLERANCE)
    details = {"rtol": rtol, "atol": atol, "max_difference": largest, "within_2_percent": usual}

    def failure(index: int, finding: str) -> Check:
        return Check(
            name, "fail", f"step {steps[index]}: {finding}", details, Divergence(steps[index], name), (finding,)
        )

    if not _are_close(ours, theirs, rtol, atol):
        index = int((~torch.isclose(theirs, ours, rtol=rtol, atol=atol)).nonzero()[0])
        return failure(index, f"the {name} is {candidate[index]:.8g} against the baseline's {baseline[index]:.8g}")
    if sound < shared and broken[0] == broken[1]:
        return Check(name, "error", f"the {name} is NaN or infinite on both sides from step {steps[sound]}", details)
    if sound < shared:
        return failure(sound, f"the {'baseline' if broken[0] < broken[1] else 'candidate'}'s {name} is NaN or infinite")
    if not whole:
        return failure(sound, f"the candidate has {len(candidate)} steps and the baseline {len(baseline)}")
    coarsest = 0.0 if rounding is None else float(rounding.max())
    logged = f", and {coarsest:.1g} for the digits logged" if coarsest > 1e-9 else ""
    return Check(
        name,
        "pass",
        f"largest difference {largest:.1e} (assert_close, rtol {rtol:.2g}, atol {atol:.2g}{logged})",
        details,
    )
