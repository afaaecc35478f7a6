"""The checks on what the model was given, and on what it gave back."""

import dataclasses
import math

import torch

from orchestrator.checks.case import Case
from orchestrator.checks.diagnosis import patterns
from orchestrator.checks.evidence import Evidence
from orchestrator.checks.sensitivity import caught_errors
from orchestrator.checks.tensors import failure, first_step, success
from orchestrator.checks.verdict import Check, Divergence

# One other row in a batch of eight moves a typical gradient by about twice this.
_SEES_OTHER_DATA = 0.25
_FORM_ONLY = "the inputs differ, as with other padding, and yet give the same loss and gradients"


def _check_batch(case: Case, evidence: Evidence) -> Check:
    comparison = evidence.comparison
    for batch in comparison.batches[:1]:
        divergence = Divergence(batch.step, "batch", next(iter(batch.inputs), None))
        failed = failure("batch", divergence, patterns.batch_findings(batch, evidence.candidate))
        return dataclasses.replace(failed, details={"same_size": batch.rows[0] == batch.rows[1]})
    if not comparison.inputs:
        return Check("batch", "not_checked", "the two models were given no input of the same name")
    ours = comparison.rows[0] / patterns.ranks_sharing_rows(evidence.baseline)
    theirs = comparison.rows[1] / patterns.ranks_sharing_rows(evidence.candidate)
    if ours != theirs and case.has_script:
        summary = (
            f"the global batch has {theirs:g} rows in the candidate and {ours:g} in the baseline, and they are copies "
            "of the same ones: the ranks or micro-batches do not split the data"
        )
        return Check("batch", "error", summary)
    when = "every step at which they were seen" if comparison.unseen_batches else "every step"
    summary = f"the same {', '.join(comparison.inputs)} at {when}"
    return Check("batch", "pass", summary, unseen_steps=tuple(comparison.unseen_batches))


def _check_outputs(evidence: Evidence) -> Check:
    step = first_step(evidence.over("output"))
    if step is None:
        unseen = (~evidence.comparison["output"].compared.any(1)).nonzero()[:, 0] + 1
        return dataclasses.replace(success("outputs", evidence, "output"), unseen_steps=tuple(unseen.tolist()))
    modules, over = evidence.comparison["module"], evidence.over("module")[step]
    first = int(evidence.over("output")[step].nonzero()[0])
    findings, name = [f"the model's output {evidence.size('output', step, first)}"], None
    if over.any():
        column = int(over.nonzero()[0])
        name = modules.names[column]
        agreeing = [modules.names[earlier] for earlier in range(column) if modules.compared[step, earlier]]
        before = f"; it is not yet in {agreeing[-1]}" if agreeing else ""
        findings.append(f"the difference first appears in the output of {name}{before}")
    return failure("outputs", Divergence(step + 1, "forward", name or "output", name), findings)


def _without_outputs(evidence: Evidence, steps: list[int]) -> Evidence:
    output = evidence.comparison["output"]
    compared = output.compared.index_fill(0, torch.tensor(steps) - 1, False)
    distances = evidence.comparison.distances | {"output": dataclasses.replace(output, compared=compared)}
    return dataclasses.replace(evidence, comparison=dataclasses.replace(evidence.comparison, distances=distances))


def check_batch_and_outputs(case: Case, evidence: Evidence, loss: Check, gradients: Check) -> tuple[Check, Check]:
    """A script's inputs may differ in form alone. That excuses only the steps at which they do, and only where the
    gradients would have shown other data."""
    differing = [batch.step for batch in evidence.comparison.batches]
    agree_before = min((check.divergence.step for check in (loss, gradients) if check.divergence), default=math.inf)
    may_excuse = case.has_script and case.level != "approximate" and gradients.verdict != "not_checked"
    if not (may_excuse and differing and differing[0] < agree_before):
        return _check_batch(case, evidence), _check_outputs(evidence)
    outputs = _check_outputs(_without_outputs(evidence, differing))
    if outputs.verdict == "not_checked":
        outputs = Check("outputs", "not_checked", _FORM_ONLY)
    typical = caught_errors(evidence).nanmedian(1).values
    for step in differing:
        if not typical[step - 1] <= _SEES_OTHER_DATA:
            why = "the gradient check is too blunt there to tell other padding from other data"
            return Check("batch", "error", f"the batches differ at step {step}, and {why}", too_blunt=True), outputs
    return Check("batch", "not_checked", _FORM_ONLY), outputs
