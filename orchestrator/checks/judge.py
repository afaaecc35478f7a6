"""Puts the checks together into one verdict."""

import dataclasses
import functools
from dataclasses import dataclass

from orchestrator.checks import scripts, tensors
from orchestrator.checks.diagnosis import patterns
from orchestrator.checks.environments import check_environments
from orchestrator.checks.numeric import noise
from orchestrator.checks.numeric.distance import compare
from orchestrator.checks.numeric.limits import approximate_limits, exact_limits
from orchestrator.checks.numeric.noise import Sample
from orchestrator.checks.promises import check_clip_limit, check_memory_saving
from orchestrator.checks.proof import check_feature
from orchestrator.checks.restarts import check_restarts
from orchestrator.checks.script_state import check_script_state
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


def _precision(run: Run) -> str | None:
    return run.spec["side"]["train"]["precision"] if run.was_asked("train.precision") else run.precision()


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
        found = {self.baseline_precision, _precision(self.candidate) or self.baseline_precision}
        return next(precision for precision in ("bf16", "fp16", "fp32") if precision in found)

    @property
    def baseline_precision(self) -> str:
        """Noise runs are never compiled, so they show it where a compiled baseline does not."""
        return next(filter(None, map(_precision, (self.baseline, *(sample.run for sample in self.samples)))), "fp32")

    @property
    def has_script(self) -> bool:
        return self.baseline.is_script or self.candidate.is_script

    @property
    def margin(self) -> float:
        return self.settings.noise.margin or noise.MARGINS[self.baseline_precision]


def _evidence(case: Case) -> tuple[Evidence, tuple[int, str] | None]:
    comparison, tie = compare(case.baseline, case.candidate), None
    samples = case.samples
    if scripts.clips_unseen(case.baseline, case.candidate):
        comparison = scripts.after_clipping(comparison)
        samples = [dataclasses.replace(found, comparison=scripts.after_clipping(found.comparison)) for found in samples]
    if case.level == "exact":
        limits = exact_limits(comparison)
    elif case.level == "approximate":
        limits = approximate_limits(comparison, case.settings.sqnr)
    else:
        unit = noise.UNITS[case.baseline_precision]
        measured = functools.partial(noise.rounding_limits, comparison, samples, margin=case.margin, unit=unit)
        limits = measured()
        if tie := noise.first_tie(comparison, limits):
            limits = measured(tie=tie[0])
    return Evidence(comparison, limits, case.level, case.baseline.spec, case.candidate.spec), tie


def _series(case: Case, name: Quantity, field: str, asked: Tolerance, tie: int | None, factor: float = 1.0) -> Check:
    """A tolerance that the user gives is used as it is. The default one is never tighter than the noise."""
    rtol, atol = _TOLERANCES[case.precision if case.level == "rounding" else case.level][name]
    if asked == Tolerance() and case.level == "rounding":
        atol = max(atol, case.margin * noise.series_noise(case.samples, field, tie))
    # Runs that are meant to differ drift apart, and then their gradients say little.
    steps = slice(1 if (case.level, name) == ("approximate", "grad_norm") else None)
    return check_series(
        name,
        getattr(case.baseline, field)[steps],
        [factor * value for value in getattr(case.candidate, field)[steps]],
        rtol=rtol if asked.rtol is None else asked.rtol,
        atol=atol if asked.atol is None else asked.atol,
    )


def _loss(case: Case, tie: int | None) -> Check:
    """What scripts log is compared only with its like."""
    runs = case.baseline, case.candidate, *(sample.run for sample in case.samples)
    if not case.has_script or all(run.logged for run in runs):
        return _series(case, "loss", "losses", case.settings.loss, tie)
    factor = scripts.loss_factor(case.baseline, case.candidate) if case.baseline.probed_steps else 1.0
    check = _series(case, "loss", "backward_losses", case.settings.loss, tie, factor)
    if check.verdict == "not_checked":
        return dataclasses.replace(
            check, summary="backward was given no single number, and {loss_file} was not written"
        )
    scaled = f", the candidate's times {factor:g}" if factor != 1 else ""
    return dataclasses.replace(
        check,
        summary=f"{check.summary}; as backward saw it{scaled}",
        details=check.details | {"backward_factor": factor},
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
    if excuse := scripts.excuse(first, case.baseline, case.candidate, checks):
        return Judgement("error", excuse)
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
    if [check.name for _, check in failures] == ["loss"] and case.has_script and case.candidate.logged:
        findings.append("the gradients agree, so look at what the script logs: it may be one rank's own loss")
    findings += scripts.hints(first, case.baseline, case.candidate, checks)
    where = _WORDS.get(first.quantity, f"the {first.quantity}")
    reason = f"The runs first differ at step {first.step}, in {where}: {findings[0]}."
    return Judgement("fail", reason, first_divergence=first, diagnosis=tuple(findings))


def _unearned(case: Case, checks: list[Check], sensitivity: Sensitivity | None) -> str | None:
    """Why a pair in which nothing failed still has no pass."""
    settings = case.settings
    required = settings.require if case.has_script and settings.require else ["loss", *settings.require]
    for check in checks:
        if check.verdict == "error":
            return f"No verdict: {check.summary}."
        if check.verdict == "not_checked" and check.name in required:
            return f"The required check '{check.name}' could not be made: {check.summary}."
    for side, run in (("baseline", case.baseline), ("candidate", case.candidate)):
        if run.logged and len(run.losses) != run.steps:
            return f"The {side} logged {len(run.losses)} losses for {run.steps} steps."
    if sensitivity is None:
        needed = "gradients" in settings.require or settings.sensitivity
        return "The gradient check could not be made: no gradient of the first step was seen." if needed else None
    if settings.sensitivity and sensitivity.worst_tensor > settings.sensitivity:
        return f"The check is less sensitive than checks.sensitivity={settings.sensitivity:g}: {sensitivity.statement}."
    if sensitivity.common_scale > _BLIND and "gradients" in settings.require:
        return f"The gradient check could see almost nothing: {sensitivity.statement}."
    return None


def _obstacle(case: Case, proofs: list[Check]) -> str | None:
    """Why the two runs are not compared at all."""
    for proof in proofs:
        if proof.verdict != "pass":
            return f"{proof.summary[0].upper()}{proof.summary[1:]}."
    if how := noise.unrepeatable(case.samples, noise.UNITS[case.baseline_precision]):
        mend = "Seed torch, random and numpy in the script, as transformers.set_seed does"
        weights = ", or set copy_weights=true" if "weights" in how else ""
        return f"The baseline does not repeat itself: run again, it {how}. {mend}{weights}."
    return scripts.incomparable(case.baseline, case.candidate, case.level)


def _compare(case: Case, evidence: Evidence | None, tie: int | None) -> list[Check]:
    checks = [_loss(case, tie), _series(case, "grad_norm", "grad_norms", case.settings.grad_norm, tie)]
    if evidence is None:
        return [*checks, *(Check(name, "not_checked", "the probe was off") for name in _PROBED)]
    checks += _probe_checks(evidence, case.settings)
    checks += filter(
        None, [check_clip_limit(case.baseline, case.candidate), *check_restarts(case.baseline, case.candidate)]
    )
    unit = noise.UNITS[case.baseline_precision]
    checks += check_script_state(case.baseline, case.candidate, case.samples, margin=case.margin, unit=unit)
    if case.has_script and case.level != "approximate" and scripts.batches_differ_in_form_only(checks):
        why = "the inputs differ, as with other padding, and yet give the same loss and gradients"
        return [
            Check(check.name, "not_checked", why) if check.name in ("batch", "outputs") else check for check in checks
        ]
    return checks


def judge(case: Case) -> Judgement:
    runs = case.baseline, case.candidate
    proofs = [check_feature(*runs), *filter(None, [check_environments(*runs)])]
    if obstacle := _obstacle(case, proofs):
        return Judgement("error", obstacle, tuple(proofs))
    evidence, tie = _evidence(case) if all(run.probed_steps for run in runs) else (None, None)
    checks = [*proofs, *_compare(case, evidence, tie and tie[0])]
    checks += filter(None, [check_memory_saving(*runs, case.settings.memory_saving)])
    notes = list(scripts.notes(*runs))
    if scripts.clips_unseen(*runs):
        notes.append("only one side clips through torch's functions, so the gradients are compared after clipping")
    if tie:
        notes.append(
            f"{tie[1]} broke a routing tie the other way at step {tie[0]}; the limits allow for that from there on"
        )
    # Tensors that were not matched explain any difference in the others.
    unmatched = any(check.name == "weights" and check.details.get("rename") for check in checks)
    judgement = None if unmatched else _failed(case, checks)
    if judgement is None:
        sensitivity = find_sensitivity(evidence) if evidence else None
        statement = sensitivity.statement if sensitivity else "losses alone are weak evidence"
        problem = _unearned(case, checks, sensitivity) or scripts.ranks_idle(*runs, checks)
        judgement = Judgement(
            "error" if problem else "pass", problem or f"The runs agree: {statement}.", sensitivity=sensitivity
        )
    return dataclasses.replace(
        judgement, checks=tuple(checks), notes=tuple(notes), maps=evidence.maps() if evidence else ()
    )
