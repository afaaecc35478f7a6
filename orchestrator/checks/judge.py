"""Puts the checks together into one verdict."""

import dataclasses
from collections.abc import Iterator

from orchestrator.checks import batches, completeness, effect, replayed, restarts, scripts, tensors, zero
from orchestrator.checks.case import Case
from orchestrator.checks.copies import check_copies
from orchestrator.checks.diagnosis.explain import explain
from orchestrator.checks.diagnosis.stages import stage_findings
from orchestrator.checks.dropout import check_dropout
from orchestrator.checks.environments import check_environments
from orchestrator.checks.evidence import Evidence, gather_evidence
from orchestrator.checks.logged import after_gradients, check_grad_norm, check_loss
from orchestrator.checks.numeric.derived import Weights
from orchestrator.checks.numeric.limits import bit_identical
from orchestrator.checks.numeric.noise import unrepeatable
from orchestrator.checks.obstacles import with_obstacles
from orchestrator.checks.promises import check_clip_limit, check_memory_saving
from orchestrator.checks.proof import check_feature, unproven_keys
from orchestrator.checks.randomness import other_draws
from orchestrator.checks.replicas import check_replicas
from orchestrator.checks.saved_files import check_saved_files
from orchestrator.checks.script_state import check_script_state
from orchestrator.checks.sensitivity import find_sensitivity
from orchestrator.checks.split_by_hand import split_by_hand
from orchestrator.checks.verdict import Check, Judgement, Sensitivity
from orchestrator.config.schema import Checks

_PROBED = ("weights", "batch", "outputs", "gradients", "clipping", "updates", "replicas")
_BLIND = 0.5  # a check that would miss even this factor on every gradient has checked nothing


def _incomplete(case: Case) -> str | None:
    for side, run in case.sides.items():
        for gap in completeness.record_gaps(run):
            return f"The {side} {gap}."
    return None


def _obstacles(case: Case, proofs: list[Check]) -> Iterator[str | None]:
    for proof in proofs:
        if proof.verdict != "pass":
            yield f"{proof.summary[0].upper()}{proof.summary[1:]}."
    yield replayed.not_replayed(case.candidate) if proofs[0].verdict == "pass" else None
    if unrepeated := unrepeatable(case.samples, case.unit):
        mend = "Seed torch, random and numpy in the script, as transformers.set_seed does"
        weights = ", or set copy_weights=true" if unrepeated.in_weights else ""
        yield f"The baseline does not repeat itself: run again, it {unrepeated.how}. {mend}{weights}."
    yield scripts.incomparable(case.baseline, case.candidate, case.level)


def _obstacle(case: Case, proofs: list[Check]) -> str | None:
    """Why the two runs are not compared at all, if they are not. It gives every reason, so that one edit can do."""
    for side, run in case.sides.items():
        if reason := restarts.never_resumed(side, run):
            return reason
    if reasons := " ".join(filter(None, _obstacles(case, proofs))):
        return reasons
    probed = case.baseline.probed_steps and case.candidate.probed_steps
    has_limits = case.at_floor or any(sample.kind == "rounding" for sample in case.samples)
    if probed and case.level == "rounding" and not has_limits:
        return "The baseline has no noise runs, from which the limits for rounding come."
    return None


def _what_training_left(case: Case, evidence: Evidence, checks: list[Check]) -> list[Check]:
    """The checks on a script's copies and files. Once training itself differs, they would only repeat that."""
    trained_alike = not any(check.divergence for check in checks) and case.baseline.steps == case.candidate.steps
    if case.has_crashed or not (trained_alike and case.baseline.is_script and case.candidate.is_script):
        return []
    weights = Weights(case, evidence)
    return list(filter(None, (check_copies(case, weights), check_saved_files(case, evidence, weights))))


def _probe_checks(case: Case, evidence: Evidence, loss: Check) -> list[Check]:
    gradients = tensors.check_parameters("gradients", evidence, "gradient", "gradient")
    checks = [
        tensors.check_weights(evidence),
        *replayed.check_own_data(case.baseline, case.candidate, evidence),
        *batches.check_batch_and_outputs(case, evidence, loss, gradients),
        check_replicas(evidence),
        gradients,
        tensors.check_parameters("clipping", evidence, "clipping", "clipping"),
        tensors.check_learning_rate(evidence),
    ]
    if case.level == "approximate":
        checks.append(tensors.check_movement(evidence, case.settings.sqnr.updates))
        checks.append(tensors.check_parameters("final_weights", evidence, "final", "update"))
        if evidence.comparison.rewound:
            checks.append(tensors.check_parameters("tensor_updates", evidence, "update", "update"))
    else:
        checks.append(tensors.check_parameters("updates", evidence, "update", "update"))
    checks += filter(None, [check_clip_limit(case.baseline, case.candidate)])
    diverged = any(check.divergence for check in checks)
    checks += restarts.check_restarts(case.baseline, case.candidate, diverged=diverged)
    checks += check_script_state(case)
    return [*checks, *_what_training_left(case, evidence, checks)]


def _compare(case: Case, evidence: Evidence | None) -> list[Check]:
    loss = check_loss(case, evidence)
    checks = [loss, check_grad_norm(case, evidence)]
    if evidence:
        checks += _probe_checks(case, evidence, loss)
        checks[0] = after_gradients(loss, checks)
    else:
        checks += [Check(name, "not_checked", "the probe was off") for name in _PROBED]
    runs = case.baseline, case.candidate
    steps = None if case.has_crashed else completeness.check_steps(*runs)
    others = steps, check_memory_saving(*runs, case.settings.memory_saving)
    return [*checks, *filter(None, others), *check_dropout(*runs)]


def _failed(case: Case, checks: list[Check]) -> Judgement | None:
    if any(check.name == "weights" and check.details.get("rename") for check in checks):
        return None  # tensors that were not matched explain any difference in the others
    if divergences := [check.divergence for check in checks if check.divergence]:
        first = restarts.first_cause(min(divergences, key=lambda divergence: divergence.order), checks)
        if excuse := scripts.excuse(first, case.baseline, case.candidate):
            return Judgement("error", excuse)
        if unmatched := other_draws(first, case.baseline, case.candidate, checks):
            return unmatched
        found = explain(case, first, checks)
        failed = Judgement(
            "fail", found.reason, first_divergence=first, diagnosis=found.diagnosis, likely_causes=found.likely_causes
        )
        return dataclasses.replace(failed, unshared="batches") if replayed.may_help(case, first, checks) else failed
    for check in checks:
        if check.verdict == "fail":  # outside the steps of training
            reason = f"The {check.name} check failed: {check.summary}."
            return Judgement("fail", reason, diagnosis=check.findings or (check.summary,))
    return None


def _unearned(case: Case, checks: list[Check], sensitivity: Sensitivity | None) -> str | None:
    """Why a pair in which nothing failed still has no pass, if it has none."""
    settings = case.settings
    compared = [name for name in settings.require if name != "effect"]
    required = compared if case.has_script and compared else ["loss", *compared]
    for check in checks:
        if check.verdict == "error" and not check.too_blunt:
            return f"No verdict: {check.summary}."
        if check.verdict == "not_checked" and check.name in required:
            return f"The required check '{check.name}' could not be made: {check.summary}."
        if check.unseen_steps and check.name in required:
            return f"The required check '{check.name}' could not be made at step {check.unseen_steps[0]}."
    for side, run in case.sides.items():
        if run.logged and len(run.losses) not in (run.steps, run.steps + len(run.skipped_before)):
            return f"The {side} logged {len(run.losses)} losses for {run.steps} steps."
    if sensitivity is None:
        needed = "gradients" in settings.require or settings.sensitivity
        return "The gradient check could not be made: no gradient of the first step was seen." if needed else None
    return None


def _too_blunt(settings: Checks, checks: list[Check], sensitivity: Sensitivity | None) -> str | None:
    """Why the pair has no pass unless a sharper follow-up gives it one, if that is so."""
    for check in checks:
        if check.too_blunt:
            return f"No verdict: {check.summary}."
    if sensitivity is None:
        return None
    if settings.sensitivity and sensitivity.worst_tensor > settings.sensitivity:
        return f"The check is less sensitive than checks.sensitivity={settings.sensitivity:g}: {sensitivity.statement}."
    if sensitivity.common_scale > _BLIND and "gradients" in settings.require:
        return f"The gradient check could see almost nothing: {sensitivity.statement}."
    return None


def _agreed(case: Case, evidence: Evidence | None, checks: list[Check]) -> Judgement:
    """The judgement of a pair in which nothing failed: a pass, with all that it does not show, or an error."""
    sensitivity = find_sensitivity(evidence) if evidence else None
    identical = evidence is not None and bit_identical(evidence.comparison)
    unproven = unproven_keys(case.baseline, case.candidate, case.differences, checks)
    if "effect" in case.settings.require:
        checks = [*checks, effect.check_effect(case, unproven, identical)]
    if evidence:
        unproven += completeness.unobserved_tensors(evidence.comparison)
        unproven += [name for check in checks for name in check.unproven]
        unproven += restarts.steps_left_out(case.baseline, case.candidate)
        unproven += replayed.unproven_by_replay(case.candidate)
    problem = _unearned(case, checks, sensitivity) or scripts.ranks_idle(case.baseline, case.candidate, checks)
    judgement = Judgement(
        "error" if problem else "pass",
        problem or "",
        tuple(checks),
        sensitivity=sensitivity,
        unproven=tuple(unproven),
        not_checked=effect.not_checked(checks),
        bit_identical=identical,
    )
    if problem:
        return judgement
    if blunt := _too_blunt(case.settings, checks, sensitivity):
        judgement = dataclasses.replace(judgement, verdict="error", reason=blunt)
    else:
        judgement = dataclasses.replace(judgement, reason=effect.reason_of_a_pass(judgement))
    return with_obstacles(judgement, case, evidence) if evidence else judgement


def judge(case: Case) -> Judgement:
    runs = case.baseline, case.candidate
    if gap := _incomplete(case) or split_by_hand(*runs):
        return Judgement("error", gap)
    proofs = [
        check_feature(*runs),
        *filter(None, [check_environments(*runs, allow_same=case.settings.allow_same_code)]),
    ]
    if obstacle := _obstacle(case, proofs):
        return Judgement("error", obstacle, tuple(proofs))
    evidence = gather_evidence(case) if all(run.probed_steps for run in runs) else None
    checks = [*proofs, *_compare(case, evidence)]
    if failure := _failed(case, checks):
        judgement = dataclasses.replace(failure, checks=tuple(checks))
        if evidence and judgement.verdict == "fail":
            in_pipeline = stage_findings(case, evidence, judgement.first_divergence)
            judgement = dataclasses.replace(judgement, diagnosis=(*judgement.diagnosis, *in_pipeline))
            judgement = with_obstacles(judgement, case, evidence)
    else:
        judgement = _agreed(case, evidence, checks)
    notes = [*scripts.notes(*runs), *restarts.alignment_notes(*runs), *zero.notes(*runs)]
    if any(run.lost_its_dropout for run in runs):
        notes.append("twinrun turned the script's dropout off on both sides")
    if evidence and (tie := evidence.tie):
        notes.append(
            f"{tie.router} broke a routing tie the other way at step {tie.step}; "
            "the limits allow for that from there on"
        )
    return dataclasses.replace(judgement, notes=tuple(notes), maps=evidence.maps() if evidence else ())


def judge_without_noise(case: Case) -> Judgement | None:
    """The pass of a pair that agrees too closely for any noise to matter; None if its verdict needs the noise runs."""
    if case.level == "approximate" or (case.level == "rounding" and case.precision != "fp32"):
        return None
    judgement = judge(dataclasses.replace(case, samples=[], at_floor=True))
    return judgement if judgement.verdict == "pass" else None
