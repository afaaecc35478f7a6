"""What kept a judgement from being sharp, so that a follow-up can remove it."""

import dataclasses

import torch

from orchestrator.checks.case import Case
from orchestrator.checks.evidence import Evidence
from orchestrator.checks.numeric.distance import PARAMETER_QUANTITIES
from orchestrator.checks.restarts import went_back
from orchestrator.checks.sensitivity import WEAK, blindness
from orchestrator.checks.verdict import COMPUTED, Check, Divergence, Judgement, Obstacle
from orchestrator.record.run import Run

_HINTS: dict[Obstacle, str] = {
    "kinks": "a ReLU or a max pool took another branch on the two sides, which rounding alone can bring about",
    "drift": "the runs had drifted far apart before this step, so the difference may be chance",
}


def has_kinks(run: Run) -> bool:
    return any(rank.kinks for rank in run.observed)


def _branches(run: Run) -> list[int] | None:
    """By step, the digest of the branches that all ranks' kinks took; None if they have none."""
    if not has_kinks(run):
        return None
    by_segment = (zip(*(rank.kinks or () for rank in segment.observed), strict=False) for segment in run.segments)
    return [sum(ranks) for steps in by_segment for ranks in steps]


def _first_other_branch(case: Case) -> int | None:
    ours, theirs = _branches(case.baseline), _branches(case.candidate)
    if ours is None or theirs is None:
        return None if ours == theirs else 1  # one side's are hidden, as in a compiled graph
    return next((step for step, both in enumerate(zip(ours, theirs, strict=False), 1) if both[0] != both[1]), None)


def _red_checks(judgement: Judgement) -> list[Check]:
    return [check for check in judgement.checks if check.verdict in ("fail", "error")]


def _may_be_a_kink(case: Case, judgement: Judgement) -> bool:
    if (step := _first_other_branch(case)) is None:
        return False
    earliest = Divergence(step, "gradient").order  # a kink changes no value in the forward pass
    return all(check.divergence and check.divergence.order >= earliest for check in _red_checks(judgement))


def have_parted(blind_before: torch.Tensor) -> bool:
    """Whether drift has by now made the limits wider than the tensors themselves."""
    return len(blind_before) > 1 and float(blind_before[-1]) > max(1.0, 2 * float(blind_before[0]))


def _may_be_drift(judgement: Judgement, blind_before: torch.Tensor) -> bool:
    """Runs that have parted each meet spikes of their own. That does not excuse a loss beyond its limit."""
    return have_parted(blind_before) and all(check.name != "loss" for check in _red_checks(judgement))


def _chance(case: Case, evidence: Evidence, judgement: Judgement, blind_before: torch.Tensor) -> Obstacle | None:
    if judgement.verdict != "fail" or case.level != "rounding" or case.baseline.spec.rewind:
        return None
    finite = all(evidence.comparison[quantity].error.isfinite().all() for quantity in PARAMETER_QUANTITIES)
    if not (finite and all(check.name in COMPUTED for check in _red_checks(judgement))):
        return None
    if _may_be_a_kink(case, judgement):
        return "kinks"
    return "drift" if _may_be_drift(judgement, blind_before) else None


def with_obstacles(judgement: Judgement, case: Case, evidence: Evidence) -> Judgement:
    """For a failure, the obstacles are those that may have hidden an earlier difference."""
    if went_back(case.baseline) or went_back(case.candidate):
        return judgement  # its rewinds would fall on other steps than the other side's
    first, blind = judgement.first_divergence, blindness(evidence)
    if judgement.verdict == "fail" and (first is None or first.order <= Divergence(1, "forward").order):
        return judgement
    at_start, before = float(blind[0]), blind[: first.step - 1] if first else blind
    without_drift = 2 * at_start if at_start > WEAK else WEAK
    weak = bool((before > WEAK).any())
    chance = _chance(case, evidence, judgement, before)
    found: dict[Obstacle, bool] = {
        "precision": case.level == "rounding" and at_start > WEAK and case.has_low_precision,
        "drift": bool(((before > without_drift) | before.isinf()).any()),
        "kinks": chance == "kinks" or (weak and case.level == "rounding" and has_kinks(case.baseline)),
    }
    return dataclasses.replace(
        judgement,
        obstacles=frozenset(name for name, present in found.items() if present),
        chance=chance,
        diagnosis=(*judgement.diagnosis, _HINTS[chance]) if chance else judgement.diagnosis,
        sharp_steps=frozenset(((before <= WEAK).nonzero()[:, 0] + 1).tolist()),
    )
