"""Puts the checks together into one verdict."""

import dataclasses
import functools
from dataclasses import dataclass

from orchestrator.checks import noise, patterns, tensors
from orchestrator.checks.distance import compare
from orchestrator.checks.limits import approximate_limits, exact_limits
from orchestrator.checks.noise import Sample
from orchestrator.checks.promises import check_clip_limit, check_memory_saving
from orchestrator.checks.proof import check_feature
from orchestrator.checks.restarts import check_restarts
from orchestrator.checks.sensitivity import find_sensitivity
from orchestrator.checks.series import check_series
from orchestrator.checks.tensors import Evidence
from orchestrator.checks.verdict import Check, Judgement, Quantity, Sensitivity
from orchestrator.config.schema import Checks, Level, Tolerance
from orchestrator.record.run import Run

# rtol and atol, for the loss and for the gradient norm. Under FSDP2 the count of tokens that divides the loss
# is cast to the low precision, so a loss may be off by one unit of it.
_TOLERANCES = {
    "exact": {"loss": (0.0, 0.0), "grad_norm": (0.0, 0.0)},
    "fp32": {"loss": (1e-6, 4e-6), "grad_norm": (1e-4, 0.0)},
    "fp16": {"loss": (2e-3, 1e-4), "grad_norm": (2e-2, 0.0)},
    "bf16": {"loss": (8e-3, 1e-3), "grad_norm": (5e-2, 0.0)},
    "approximate": {"loss": (2e-2, 2e-2), "grad_norm": (2e-1, 0.0)},
}
_PROBED = ("weights", "batch", "outputs", "gradients", "clipping", "updates", "replicas")
_BLIND = 0.5  # a check that would miss even this factor on every gradient has checked nothing
_WORDS = {"forward": "the forward pass", "grad_norm": "the gradient norm", "clipping": "clipping"}


@dataclass(frozen=True)
class Case:
    baseline: Run
    candidate: Run
    samples: list[Sample]
    level: Level
    settings: Checks

    @property
    def precision(self) -> str:
        """The coarser of the two sides'."""
        found = {run.spec["side"]["train"]["precision"] for run in (self.baseline, self.candidate)}
        return next(precision for precision in ("bf16", "fp16", "fp32") if precision in found)

    @property
    def baseline_precision(self) -> str:
        return self.baseline.spec["side"]["train"]["precision"]

    @property
    def margin(self) -> float:
        return self.settings.noise.margin or noise.MARGINS[self.baseline_precision]


def _evidence(case: Case) -> tuple[Evidence, tuple[int, str] | None]:
    comparison, tie = compare(case.baseline, case.candidate), None
    if case.level == "exact":
        limits = exact_limits(comparison)
    elif case.level == "approximate":
        limits = approximate_limits(comparison, case.settings.sqnr)
    else:
        unit = noise.UNITS[case.baseline_precision]
        measured = functools.partial(noise.rounding_limits, comparison, case.samples, margin=case.margin, unit=unit)
        limits = measured()
        if tie := noise.first_tie(comparison, limits):
            limits = measured(tie=tie[0])
    return Evidence(comparison, limits, case.level, case.baseline.spec, case.candidate.spec), tie


def _series(case: Case, name: Quantity, field: str, asked: Tolerance, tie: int | None) -> Check:
    """A tolerance that the user gives is used as it is. The default one is never tighter than the noise."""
    rtol, atol = _TOLERANCES[case.precision if case.level == "rounding" else case.level][name]
    if asked == Tolerance():
        atol = max(atol, case.margin * noise.series_noise(case.baseline, case.samples, field, tie))
    # Runs that are meant to differ drift apart, and then their gradients say little.
    steps = slice(1 if (case.level, name) == ("approximate", "grad_norm") else None)
    return check_series(
        name,
        getattr(case.baseline, field)[steps],
        getattr(case.candidate, field)[steps],
        rtol=rtol if asked.rtol is None else asked.rtol,
        atol=atol if asked.atol is None else asked.atol,
    )


def _probe_checks(evidence: Evidence, settings: Checks) -> list[Check]:
    checks = [
        tensors.check_weights(evidence),
        tensors.check_batch(evidence),
        tensors.check_outputs(evidence),
        tensors.check_replicas(evidence),
        tensors.check_parameters("gradients", evidence, "gradient", "gradient"),
        tensors.check_parameters("clipping", evidence, "clipping", "clipping"),
        tensors.check_learning_rate(evidence),
    ]
    if evidence.level != "approximate":
        return [*checks, tensors.check_parameters("updates", evidence, "update", "update")]
    final = tensors.check_parameters("final_weights", evidence, "final", "update")
    return [*checks, tensors.check_movement(evidence, settings.sqnr.updates), final]


def _failed(case: Case, checks: list[Check]) -> Judgement | None:
    failures = sorted(
        ((check.divergence, check) for check in checks if check.divergence), key=lambda item: item[0].order
    )
    if not failures:
        # What went wrong may lie outside the steps of training.
        other = next((check for check in checks if check.verdict == "fail"), None)
        return (
            Judgement("fail", f"The {other.name} check failed: {other.summary}.", diagnosis=(other.summary,))
            if other
            else None
        )
    first = failures[0][0]
    # A wrong loss is best explained by what it does to the gradients.
    related = {first.quantity, *(("gradient",) if first.quantity == "loss" else ())}
    findings = [
        finding
        for divergence, check in failures
        if divergence.step == first.step and divergence.quantity in related
        for finding in check.findings
    ]
    if first.quantity != "loss" or any(check.name == "outputs" and check.verdict != "not_checked" for check in checks):
        findings += patterns.context_findings(first.quantity, case.baseline.spec, case.candidate.spec)
    where = _WORDS.get(first.quantity, f"the {first.quantity}")
    reason = f"The runs first differ at step {first.step}, in {where}: {findings[0]}."
    return Judgement("fail", reason, first_divergence=first, diagnosis=tuple(findings))


def _unearned(case: Case, checks: list[Check], sensitivity: Sensitivity | None) -> str | None:
    """Why a pair in which nothing failed still has no pass."""
    settings = case.settings
    for check in checks:
        if check.verdict == "error":
            return f"No verdict: {check.summary}."
        if check.verdict == "not_checked" and check.name in ("loss", *settings.require):
            return f"The required check '{check.name}' could not be made: {check.summary}."
    for side, run in (("baseline", case.baseline), ("candidate", case.candidate)):
        if len(run.losses) != run.steps:
            return f"The {side} logged {len(run.losses)} losses for {run.steps} steps."
    if sensitivity is None:
        needed = "gradients" in settings.require or settings.sensitivity
        return "The gradient check could not be made: no gradient of the first step was seen." if needed else None
    if settings.sensitivity and sensitivity.worst_tensor > settings.sensitivity:
        return f"The check is less sensitive than checks.sensitivity={settings.sensitivity:g}: {sensitivity.statement}."
    if sensitivity.common_scale > _BLIND and "gradients" in settings.require:
        return f"The gradient check could see almost nothing: {sensitivity.statement}."
    return None


def judge(case: Case) -> Judgement:
    feature = check_feature(case.baseline, case.candidate)
    if feature.verdict != "pass":
        return Judgement("error", f"{feature.summary[0].upper()}{feature.summary[1:]}.", (feature,))
    if how := noise.unrepeatable(case.samples):
        return Judgement("error", f"The baseline does not repeat itself: run again, it {how}. Seed it.", (feature,))
    evidence, tie = _evidence(case) if case.baseline.probed_steps and case.candidate.probed_steps else (None, None)
    checks = [
        feature,
        _series(case, "loss", "losses", case.settings.loss, tie and tie[0]),
        _series(case, "grad_norm", "grad_norms", case.settings.grad_norm, tie and tie[0]),
    ]
    if evidence:
        checks += _probe_checks(evidence, case.settings)
        checks += filter(
            None, [check_clip_limit(case.baseline, case.candidate), *check_restarts(case.baseline, case.candidate)]
        )
    else:
        checks += [Check(name, "not_checked", "the probe was off") for name in _PROBED]
    checks += filter(None, [check_memory_saving(case.baseline, case.candidate, case.settings.memory_saving)])
    notes = (
        [f"{tie[1]} broke a routing tie the other way at step {tie[0]}; the limits allow for that from there on"]
        if tie
        else []
    )
    judgement = _failed(case, checks)
    if judgement is None:
        sensitivity = find_sensitivity(evidence) if evidence else None
        statement = sensitivity.statement if sensitivity else "losses alone are weak evidence"
        problem = _unearned(case, checks, sensitivity)
        judgement = Judgement(
            "error" if problem else "pass", problem or f"The runs agree: {statement}.", sensitivity=sensitivity
        )
    return dataclasses.replace(judgement, checks=tuple(checks), notes=tuple(notes))
