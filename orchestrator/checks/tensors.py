"""The checks on the probe's record. Each finds its first failing step, and says what the failure looks like."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from orchestrator.checks.diagnosis import patterns, pictures
from orchestrator.checks.diagnosis.patterns import Spec
from orchestrator.checks.diagnosis.renames import suggest_rename
from orchestrator.checks.numeric.distance import Comparison
from orchestrator.checks.numeric.limits import Limits, fitted_scale, resolution
from orchestrator.checks.verdict import Check, Divergence, ErrorMap, Quantity, percent

_NOUNS = {"gradient": "gradient", "clipping": "clipped gradient", "update": "update", "final": "final weight"}


@dataclass(frozen=True)
class Evidence:
    comparison: Comparison
    limits: Limits
    level: str
    baseline: Spec
    candidate: Spec

    def over(self, quantity: str) -> torch.Tensor:
        """Which tensors are over their limits at which steps. NaN is over any limit that applies."""
        distance, limit = self.comparison[quantity], self.limits.error[quantity]
        over = ~(distance.error <= limit) & (limit != math.inf)
        if self.limits.bits and quantity in ("weights", "gradient", "update"):
            over |= ~distance.same_bits
        return over & distance.compared

    def maps(self) -> tuple[ErrorMap, ...]:
        found = []
        for quantity in ("module", "gradient", "update"):
            distance, limit = self.comparison[quantity], self.limits.error[quantity]
            share = (distance.error / limit).where(distance.error != 0, 0.0).nan_to_num(math.inf)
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
        allowed = "its bits must be equal" if self.limits.bits else f"rounding allows {percent(limit / norm)}"
        return f"is off by {percent(error / norm)}, where {allowed}"


def decibels(relative_error: float) -> float:
    return -20 * math.log10(relative_error) if relative_error else math.inf


def _first_step(over: torch.Tensor) -> int | None:
    return next(iter(over[..., None].flatten(1).any(1).nonzero().flatten().tolist()), None)


def _failure(name: str, divergence: Divergence, findings: Iterator[str] | list[str]) -> Check:
    found = tuple(findings)
    return Check(name, "fail", f"step {divergence.step}: {found[0]}", divergence=divergence, findings=found)


def _success(name: str, evidence: Evidence, quantity: str) -> Check:
    distance, limit = evidence.comparison[quantity], evidence.limits.error[quantity]
    judged = distance.compared & limit.isfinite()
    if not judged.any():
        return Check(name, "not_checked", "the two runs recorded nothing of this that can be compared")
    used = (distance.error / limit).where(judged & (distance.error > 0), -1.0).where(judged, -2.0)
    step, column = divmod(int(used.argmax()), used.shape[1])
    relative, count = float(distance.relative[step, column]), int(judged.any(0).sum())
    details: dict[str, Any] = {"tensors": count, "closest_to_limit": distance.names[column], "relative_error": relative}
    details["share_of_limit"] = max(0.0, float(used[step, column]))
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
            f"; not judged, as zero at the start or in gradient: {', '.join(details['not_judged'][:3])}"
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
        for alias, name in tied["aliases"].items():
            if alias in apart["parameters"] and name in apart["parameters"]:
                finding = f"{alias} should be tied to {name}, but in the {side} they are two tensors"
                return _failure("weights", Divergence(1, "weights", alias), [finding])
    weights, over = comparison["weights"], evidence.over("weights")[0]
    if over.any():
        column = int(over.nonzero()[0])
        findings = [f"the initial value of {weights.names[column]} {evidence.size('weights', 0, column)}"]
        findings.append(f"{int(over.sum())} of {len(over)} tensors start from other values")
        return _failure("weights", Divergence(1, "weights", weights.names[column]), findings)
    matched = {name for name, compared in zip(weights.names, weights.compared[0], strict=True) if compared}
    trainable = {name for side in (ours, theirs) for name, found in side["parameters"].items() if found["trainable"]}
    if unmatched := sorted(trainable - matched):
        rename = suggest_rename(ours["parameters"], theirs["parameters"])
        pairs = ",".join(f"{old}:{new or repr(new)}" for old, new in (rename or {"OLD": "NEW"}).items())
        summary = (
            f"{len(unmatched)} trainable tensors have no match of the same name and shape on the other side, such as "
            f'{unmatched[0]}. If only names differ, map them: "candidate.recipe.rename={{{pairs}}}"'
        )
        return Check("weights", "error", summary, {"unmatched": unmatched, "rename": rename})
    return _success("weights", evidence, "weights")


def check_batch(evidence: Evidence) -> Check:
    comparison = evidence.comparison
    if batch := comparison.batch:
        divergence = Divergence(batch.step, "batch", next(iter(batch.inputs), None))
        failure = _failure("batch", divergence, patterns.batch_findings(batch, evidence.candidate))
        return replace(failure, details={"same_size": batch.rows[0] == batch.rows[1]})
    if not comparison.inputs:
        return Check("batch", "not_checked", "the two models were given no input of the same name")
    ours, theirs = (
        rows / patterns.ranks_sharing_rows(spec)
        for rows, spec in zip(comparison.rows, (evidence.baseline, evidence.candidate), strict=True)
    )
    if ours != theirs and "script" in (
        spec["side"]["recipe"]["name"] for spec in (evidence.baseline, evidence.candidate)
    ):
        summary = (
            f"the global batch has {theirs:g} rows in the candidate and {ours:g} in the baseline, and they are copies "
            "of the same ones: the ranks or micro-batches do not split the data"
        )
        return Check("batch", "error", summary)
    return Check("batch", "pass", f"the same {', '.join(comparison.inputs)} at every step")


def check_outputs(evidence: Evidence) -> Check:
    step = _first_step(evidence.over("output"))
    if step is None:
        return _success("outputs", evidence, "output")
    modules, over = evidence.comparison["module"], evidence.over("module")[step]
    first = int(evidence.over("output")[step].nonzero()[0])
    findings, name = [f"the model's output {evidence.size('output', step, first)}"], None
    if over.any():
        column = int(over.nonzero()[0])
        name = modules.names[column]
        agreeing = [modules.names[earlier] for earlier in range(column) if modules.compared[step, earlier]]
        before = f"; it is not yet in {agreeing[-1]}" if agreeing else ""
        findings.append(f"the difference first appears in the output of {name}{before}")
    return _failure("outputs", Divergence(step + 1, "forward", name or "output", name), findings)


def _first_in_backward(evidence: Evidence, over: torch.Tensor) -> int:
    order = patterns.forward_order(evidence.comparison)
    return next(column for column in reversed(order) if over[column])


def _tensor_findings(evidence: Evidence, quantity: str, step: int, column: int, over: torch.Tensor) -> Iterator[str]:
    distance, limit, noun = evidence.comparison[quantity], evidence.limits.error[quantity], _NOUNS[quantity]
    everything = distance.compared[step] & limit[step].isfinite()
    count, total = int(over.sum()), int(everything.sum())
    if not distance.other_norm[step][everything].any():
        yield f"every {noun} is zero in the candidate"
        return
    for among, which in ((everything, f"every {noun} is"), (over, f"{count} of {total} {noun}s are")):
        if factor := patterns.common_factor(distance, limit, step, among):
            fraction = patterns.fraction(factor) if among is everything else None
            plainly = f"the {noun}s are {fraction} of the baseline's: " if fraction else ""
            yield f"{plainly}{which} {patterns.describe_factor(factor, evidence.baseline, evidence.candidate)}"
            if among is everything:
                return
            break
    yield f"the {noun} of {distance.names[column]} {evidence.size(quantity, step, column)}"
    worst = int(distance.relative[step].where(over, 0.0).nan_to_num(math.inf).argmax())
    if count > 1:
        furthest = f"{distance.names[worst]}, by {percent(float(distance.relative[step, worst]))}"
        yield f"{count} of {total} {noun}s differ; the furthest off is {furthest}"
    if quantity == "gradient" and count < total:
        yield f"in the order of the backward pass, it first appears in {distance.names[column].rpartition('.')[0]}"


def check_parameters(name: str, evidence: Evidence, quantity: str, reported_as: Quantity) -> Check:
    distance, over = evidence.comparison[quantity], evidence.over(quantity)
    scaled = torch.zeros(len(over), dtype=torch.bool)
    if quantity in evidence.limits.scale:
        factors = fitted_scale(distance, evidence.limits.scale_weights[quantity])
        scaled = (factors - 1).abs() > evidence.limits.scale[quantity]
    step = _first_step(over.any(1) | scaled)
    if step is None:
        return _success(name, evidence, quantity)
    if over[step].any():
        column = _first_in_backward(evidence, over[step])
        findings = list(_tensor_findings(evidence, quantity, step, column, over[step]))
    else:
        column = _first_in_backward(evidence, distance.compared[step])
        factor = patterns.describe_factor(float(factors[step]), evidence.baseline, evidence.candidate)
        findings = [f"taken together, the {_NOUNS[quantity]}s are {factor}"]
    tensor = distance.names[column]
    module = tensor.rpartition(".")[0] if quantity == "gradient" else None
    number = evidence.comparison.steps if quantity == "final" else step + 1
    return _failure(name, Divergence(number, reported_as, tensor, module), findings)


def check_learning_rate(evidence: Evidence) -> Check:
    ours, theirs = evidence.comparison.rates
    update = evidence.comparison["update"]
    over = ~torch.isclose(theirs, ours, rtol=1e-6, atol=0, equal_nan=True) & evidence.comparison["gradient"].compared
    step = _first_step(over)
    if step is None:
        return Check("learning_rate", "pass", "the same at every step")
    column = int(over[step].nonzero()[0])
    name, rates = update.names[column], (float(ours[step, column]), float(theirs[step, column]))
    if math.isnan(rates[0]) or math.isnan(rates[1]):
        side = "baseline" if math.isnan(rates[0]) else "candidate"
        finding = f"the {side}'s optimizer does not hold {int(over[step].sum())} of its model's tensors, such as {name}"
    else:
        finding = f"the learning rate is {rates[1]:.6g} against the baseline's {rates[0]:.6g}"
    return _failure("learning_rate", Divergence(step + 1, "update", name), [finding])


def check_movement(evidence: Evidence, limit_db: float) -> Check:
    """Weights that barely moved pass any test on their values, so their whole movement is judged too."""
    movement = evidence.comparison["movement"]
    error, norm = float(movement.error[movement.compared].norm()), float(movement.norm[movement.compared].norm())
    found = decibels(error / norm) if norm else -math.inf if error else math.inf
    if found >= limit_db:
        return Check("updates", "pass", f"all updates together have an SQNR of {found:.1f} dB", {"sqnr_db": found})
    finding = f"all updates together have an SQNR of {found:.1f} dB, below {limit_db:g} dB"
    worst = movement.names[int(movement.error.nan_to_num(math.inf).argmax())]
    return _failure("updates", Divergence(evidence.comparison.steps, "update", worst), [finding])


def check_replicas(evidence: Evidence) -> Check:
    failures = []
    quantities: tuple[Quantity, ...] = ("weights", "gradient", "clipping", "update")
    for quantity in quantities:
        distance, limit = evidence.comparison[quantity], evidence.limits.error[quantity]
        # Replicas compute in one precision, so they get no allowance for a feature that changes numbers.
        allowed = 1e4 * resolution(distance) if evidence.level == "approximate" else limit
        over = distance.spread > allowed.clamp(min=float(allowed.nanmedian()) * 1e-3)
        if (step := _first_step(over)) is not None:
            column = _first_in_backward(evidence, over[step])
            name, (first, second) = distance.names[column], distance.spread_ranks[step, column].tolist()
            what = {"weights": "initial value", "update": "updated value"}.get(quantity) or _NOUNS[quantity]
            findings = [f"ranks {first} and {second} hold different values for the {what} of {name}"]
            if quantity == "gradient":
                findings.append(
                    f"they should be replicas: {int(over[step].sum())} gradients were not reduced across them"
                )
            module = name.rpartition(".")[0] if quantity == "gradient" else None
            failures.append(_failure("replicas", Divergence(step + 1, quantity, name, module), findings))
    if failures:
        return min(failures, key=lambda check: check.divergence.order if check.divergence else (0, 0))
    ranks = evidence.comparison["weights"].spread_ranks
    if not (ranks[..., 0] != ranks[..., 1]).any():
        return Check("replicas", "pass", "no tensor is held by more than one rank")
    return Check("replicas", "pass", "ranks that hold the same tensor agree")
