"""Reads a benchmark launch three ways: as twinrun does, and as the two usual rules would."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from orchestrator.checks.numeric.distance import compare
from orchestrator.checks.numeric.limits import zero_gradient
from orchestrator.checks.series import USUAL_TOLERANCE, check_series
from orchestrator.checks.verdict import Judgement
from orchestrator.engine.result import Result
from orchestrator.plan.spec import Pair
from orchestrator.record.run import Run

Alarm = tuple[int, str] | None  # step and quantity
FIXED_LIMIT = 0.083


@dataclass(frozen=True)
class Scored:
    judgement: Judgement
    baseline: Run
    candidate: Run

    def gradient_errors(self, *, zeros_too: bool) -> torch.Tensor:
        """By step, the relative error of the worst tensor."""
        comparison = compare(self.baseline, self.candidate)
        counted = comparison["gradient"].compared & (zeros_too | ~zero_gradient(comparison))
        return comparison["gradient"].relative.where(counted, 0.0).amax(1)


def scored_pairs(result: Result) -> dict[str, Scored]:
    return {
        pair.point.axes["case"]: Scored(
            pair.judgement, *(result.outcomes[run.folder].run for run in (pair.point.baseline, pair.point.candidate))
        )
        for pair in result.pairs
        if isinstance(pair.point, Pair)
    }


def by_twinrun(pair: Scored) -> Alarm:
    found = pair.judgement.first_divergence
    return (found.step, found.quantity) if found else None


def by_loss(pair: Scored) -> Alarm:
    check = check_series(
        "loss", pair.baseline.losses, pair.candidate.losses, rtol=USUAL_TOLERANCE, atol=USUAL_TOLERANCE
    )
    return (check.divergence.step, "loss") if check.divergence else None


def by_fixed_limit(pair: Scored) -> Alarm:
    over = (~(pair.gradient_errors(zeros_too=True) <= FIXED_LIMIT)).nonzero()
    return (int(over[0]) + 1, "gradient") if len(over) else None


RULES: dict[str, Callable[[Scored], Alarm]] = {
    "twinrun": by_twinrun,
    "losses within 2%": by_loss,
    "gradients within 8.3%": by_fixed_limit,
}


def broke_its_promise(passed: Scored, in_fp32: Scored) -> bool:
    """Whether a fault that passed is above the sensitivity that the pass stated. fp32 shows its true size."""
    stated, size = passed.judgement.sensitivity, in_fp32.gradient_errors(zeros_too=False)
    return stated is None or bool(size[0] > stated.worst_tensor or size.max() > stated.all_steps)
