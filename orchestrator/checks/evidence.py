"""The distances between two runs, with the limits that they are held to."""

import dataclasses
import functools
import math
from dataclasses import dataclass

import torch

from orchestrator.checks import scripts, zero
from orchestrator.checks.case import Case
from orchestrator.checks.diagnosis import pictures
from orchestrator.checks.numeric.distance import Comparison, compare
from orchestrator.checks.numeric.floor import floor_limits
from orchestrator.checks.numeric.limits import Limits, approximate_limits, exact_limits, stray_decay
from orchestrator.checks.numeric.noise import Tie, first_tie, rounding_limits
from orchestrator.checks.verdict import ErrorMap, percent
from orchestrator.record.spec import RecordedSpec


@dataclass(frozen=True)
class Evidence:
    comparison: Comparison
    limits: Limits
    level: str
    baseline: RecordedSpec
    candidate: RecordedSpec
    tie: Tie | None = None

    def over(self, quantity: str) -> torch.Tensor:
        """Which tensors are over their limits at which steps. NaN is over any limit, and even over none."""
        distance, limit = self.comparison[quantity], self.limits.error[quantity]
        over = ~((distance.error if self.limits.bits else distance.dense_error) <= limit) & (limit != math.inf)
        if quantity not in ("module", "routing"):
            over |= ~distance.error.isfinite()
        if quantity == "update" and self.level == "rounding":
            over |= stray_decay(self.comparison, limit)
        if self.limits.bits and quantity in ("weights", "gradient", "update"):
            over |= ~distance.same_bits
        return over & distance.compared

    def maps(self) -> tuple[ErrorMap, ...]:
        found = []
        for quantity in ("module", "gradient", "update"):
            distance, limit = self.comparison[quantity], self.limits.error[quantity]
            share = (distance.dense_error / limit).where(distance.error != 0, 0.0).nan_to_num(math.inf)
            if (judged := distance.compared & (limit != math.inf)).any():
                found.append(
                    pictures.error_map(quantity, distance.names, share.where(judged, math.nan), self.over(quantity))
                )
        return tuple(found)

    def size(self, quantity: str, step: int, column: int) -> str:
        """How far off one tensor is, and how far it may be."""
        distance = self.comparison[quantity]
        error, norm = float(distance.error[step, column]), float(distance.norm[step, column])
        limit = float(self.limits.error[quantity][step, column])
        if not math.isfinite(error):
            return "is NaN or infinite"
        if not norm or not distance.other_norm[step, column]:
            return f"is zero or missing in the {'candidate' if norm else 'baseline'} only"
        if self.level == "approximate" and error:
            return f"has an SQNR of {decibels(error / norm):.1f} dB, below {decibels(limit / norm):.1f} dB"
        if error <= limit and not self.limits.bits:
            decay = float(distance.along_weights[step, column] / distance.sketched_norm[step, column])
            return f"is off by {decay:+.1e} times its weights, as it would be with another weight decay"
        allowed = "its bits must be equal" if self.limits.bits else f"rounding allows {percent(limit / norm)}"
        return f"is off by {percent(error / norm)}, where {allowed}"


def decibels(relative_error: float) -> float:
    return -20 * math.log10(relative_error) if relative_error else math.inf


def gather_evidence(case: Case) -> Evidence:
    return weigh(case, compare(case.baseline, case.candidate))


def weigh(case: Case, comparison: Comparison) -> Evidence:
    """The comparison, with the limits that this case sets."""
    samples, tie = case.samples, None
    if scripts.clips_unseen(case.baseline, case.candidate):
        comparison = scripts.after_clipping(comparison)
        samples = [dataclasses.replace(found, comparison=scripts.after_clipping(found.comparison)) for found in samples]
    if case.level == "exact":
        limits = exact_limits(comparison)
    elif case.level == "approximate":
        limits = approximate_limits(comparison, case.settings.sqnr)
    elif case.at_floor:
        limits = floor_limits(comparison)
    else:
        measured = functools.partial(rounding_limits, comparison, samples, margin=case.margin, unit=case.unit)
        limits = measured()
        if tie := first_tie(comparison, limits):
            limits = measured(tie=tie.step)
    limits = zero.allowing_rounded_start(limits, comparison, case.baseline, case.candidate)
    return Evidence(comparison, limits, case.level, case.baseline.spec, case.candidate.spec, tie)
