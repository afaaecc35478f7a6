"""The checks on the probe's record. Each finds its first failing step, and says what the failure looks like."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch

from orchestrator.checks.diagnosis import patterns
from orchestrator.checks.diagnosis.findings import NOUNS, first_in_backward, tensor_findings
from orchestrator.checks.diagnosis.weight_types import other_types
from orchestrator.checks.evidence import Evidence, decibels
from orchestrator.checks.finding import Check, Divergence, Pattern
from orchestrator.checks.numeric.limits import fitted_scale
from orchestrator.checks.renames import suggest_rename
from orchestrator.config.schema import Quantity


def first_step(over: torch.Tensor) -> int | None:
    """The first row, counted from 0, in which anything is over its limit."""
    rows = over.any(1) if over.ndim > 1 else over
    return int(rows.nonzero()[0]) if rows.any() else None


def failure(name: str, divergence: Divergence, findings: Iterator[str] | list[str]) -> Check:
    found = tuple(findings)
    return Check(name, "fail", f"step {divergence.step}: {found[0]}", divergence=divergence, findings=found)


def success(name: str, evidence: Evidence, quantity: str) -> Check:
    distance, limit = evidence.comparison[quantity], evidence.limits.error[quantity]
    judged = distance.compared & limit.isfinite()
    if not judged.any():
        return Check(name, "not_checked", "the two runs recorded nothing of this that can be compared")
    used = (distance.dense_error / limit).where(distance.error > 0, 0.0)
    step, column = divmod(int(used.where(judged, -math.inf).argmax()), used.shape[1])
    relative, count = float(distance.relative[step, column]), int(judged.any(0).sum())
    details: dict[str, Any] = {"tensors": count, "closest_to_limit": distance.names[column], "relative_error": relative}
    details["share_of_limit"] = float(used[step, column])
    tensors = f"{count} tensors, " if quantity != "output" else ""
    # Equal weights have sketches that differ by their own rounding.
    same_bits = quantity == "weights" and distance.same_bits[judged].all()
    if evidence.limits.bits or same_bits or not distance.error[judged].any():
        return Check(name, "pass", f"{tensors}equal", details)
    if evidence.level == "approximate":
        details["sqnr_db"] = decibels(relative)
        details["not_judged"] = [
            found for found, left in zip(distance.names, (distance.compared & ~judged)[0], strict=True) if left
        ]
        left_out = (
            f"; left out, since they start at zero or have no gradient: {', '.join(details['not_judged'][:3])}"
            if details["not_judged"]
            else ""
        )
        return Check(name, "pass", f"{tensors}lowest SQNR {decibels(relative):.1f} dB{left_out}", details)
    return Check(
        name, "pass", f"{tensors}at most {details['share_of_limit']:.0%} of the limit (error {relative:.1e})", details
    )


def check_weights(evidence: Evidence) -> Check:
    comparison = evidence.comparison
    ours, theirs = comparison.ours, comparison.theirs
    for tied, apart, side in ((ours, theirs, "candidate"), (theirs, ours, "baseline")):
        for alias, name in tied.aliases.items():
            if alias in apart.parameters and name in apart.parameters:
                finding = f"{alias} should be tied to {name}, but in the {side} they are two tensors"
                return failure("weights", Divergence(1, "weights", alias), [finding])
    weights, over = comparison["weights"], evidence.over("weights")[0]
    if over.any():
        column = int(over.nonzero()[0])
        findings = [f"the initial value of {weights.names[column]} {evidence.size('weights', 0, column)}"]
        findings.append(f"{int(over.sum())} of {len(over)} tensors start from other values")
        return failure("weights", Divergence(1, "weights", weights.names[column]), findings)
    matched = {name for name, compared in zip(weights.names, weights.compared[0], strict=True) if compared}
    trainable = {name for side in (ours, theirs) for name, found in side.parameters.items() if found.trainable}
    if unmatched := sorted(trainable - matched):
        rename = suggest_rename(ours.parameters, theirs.parameters)
        pairs = ",".join(f"{old}:{new or repr(new)}" for old, new in (rename or {"OLD": "NEW"}).items())
        summary = (
            f"{len(unmatched)} trainable tensors have no match of the same name and shape on the other side, such as "
            f'{unmatched[0]}. If only names differ, map them: "candidate.recipe.rename={{{pairs}}}"'
        )
        renamed: frozenset[Pattern] = frozenset({"other_names"} if rename else ())
        return Check("weights", "error", summary, {"unmatched": unmatched, "rename": rename}, patterns=renamed)
    agreed = success("weights", evidence, "weights")
    if types := other_types(ours, theirs):
        return dataclasses.replace(
            agreed, summary=f"{agreed.summary}; {types}", details=agreed.details | {"types": types}
        )
    return agreed


def check_parameters(name: str, evidence: Evidence, quantity: str, reported_as: Quantity) -> Check:
    distance, over = evidence.comparison[quantity], evidence.over(quantity)
    scaled = torch.zeros(len(over), dtype=torch.bool)
    if quantity in evidence.limits.scale:
        factors = fitted_scale(distance, evidence.limits.scale_weights[quantity])
        scaled = (factors - 1).abs() > evidence.limits.scale[quantity]
    step = first_step(over.any(1) | scaled)
    if step is None:
        return success(name, evidence, quantity)
    if over[step].any():
        column = first_in_backward(evidence.comparison, over[step])
        findings = list(tensor_findings(evidence, quantity, step, column, over[step]))
    else:
        column = first_in_backward(evidence.comparison, distance.compared[step])
        factor = patterns.describe_factor(float(factors[step]), evidence.baseline, evidence.candidate)
        findings = [f"taken together, the {NOUNS[quantity]}s are {factor}"]
    tensor = distance.names[column]
    module = tensor.rpartition(".")[0] if quantity == "gradient" else None
    number = evidence.comparison.steps if quantity == "final" else step + 1
    return evidence.sized(failure(name, Divergence(number, reported_as, tensor, module), findings))


def check_learning_rate(evidence: Evidence) -> Check:
    ours, theirs = evidence.comparison.rates
    update = evidence.comparison["update"]
    over = ~torch.isclose(theirs, ours, rtol=1e-6, atol=0, equal_nan=True) & evidence.comparison["gradient"].compared
    step = first_step(over)
    if step is None:
        return Check("learning_rate", "pass", "the same at every step")
    column = int(over[step].nonzero()[0])
    name, rates = update.names[column], (float(ours[step, column]), float(theirs[step, column]))
    if math.isnan(rates[0]) or math.isnan(rates[1]):
        side = "baseline" if math.isnan(rates[0]) else "candidate"
        finding = f"the {side}'s optimizer does not hold {int(over[step].sum())} of its model's tensors, such as {name}"
    else:
        finding = f"the learning rate is {rates[1]:.6g} against the baseline's {rates[0]:.6g}"
    return failure("learning_rate", Divergence(step + 1, "update", name), [finding])


def check_movement(evidence: Evidence, limit_db: float) -> Check:
    """Weights that barely moved pass any test on their values, so their whole movement is judged too."""
    movement = evidence.comparison["movement"]
    error, norm = float(movement.error[movement.compared].norm()), float(movement.norm[movement.compared].norm())
    found = math.inf
    if error:
        found = decibels(error / norm) if norm else -math.inf
    if found >= limit_db:
        return Check("updates", "pass", f"all updates together have an SQNR of {found:.1f} dB", {"sqnr_db": found})
    finding = f"all updates together have an SQNR of {found:.1f} dB, below {limit_db:g} dB"
    worst = movement.names[int(movement.error.nan_to_num(math.inf).argmax())]
    return failure("updates", Divergence(evidence.comparison.steps, "update", worst), [finding])
