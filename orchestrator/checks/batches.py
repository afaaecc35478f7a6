"""The checks on what the model was given, and on what it gave back."""

import dataclasses
import math
from collections.abc import Callable

import torch

from orchestrator.checks.case import Case
from orchestrator.checks.diagnosis import patterns
from orchestrator.checks.evidence import Evidence
from orchestrator.checks.finding import Check, Divergence, Pattern
from orchestrator.checks.numeric.distance import BatchDifference
from orchestrator.checks.sensitivity import caught_errors
from orchestrator.checks.tensors import failure, first_step, success
from orchestrator.record.observed import DataFacts
from orchestrator.record.run import Run

# One other row in a batch of eight moves a typical gradient by about twice this.
_SEES_OTHER_DATA = 0.25
_OTHER_FORM = "the inputs differ in form, as with other padding"
_REPACKED = "the same tokens, packed into other rows"
_FORM_ONLY = "the inputs differ, as with other padding, and yet give the same loss and gradients"


def global_rows(evidence: Evidence) -> tuple[float, float]:
    """How many rows each side trained on at step 1."""
    ours, theirs = evidence.comparison.rows
    return (
        ours / patterns.ranks_sharing_rows(evidence.baseline),
        theirs / patterns.ranks_sharing_rows(evidence.candidate),
    )


def _digests(run: Run, of: Callable[[DataFacts], list[int]]) -> list[float]:
    """By step, the sum over the ranks that hold different rows."""
    found: list[float] = []
    for segment in run.segments:
        ranks = [of(rank.data) if rank.data else [] for rank in segment.observed]
        found += [sum(step) / patterns.ranks_sharing_rows(segment.spec) for step in zip(*ranks, strict=False)]
    return found


def _steps_with_equal(case: Case, of: Callable[[DataFacts], list[int]]) -> set[int]:
    both = zip(_digests(case.baseline, of), _digests(case.candidate, of), strict=False)
    return {step for step, (ours, theirs) in enumerate(both, 1) if ours and ours == theirs}


def _check_batch(case: Case, evidence: Evidence, differing: list[BatchDifference]) -> Check:
    comparison = evidence.comparison
    ours, theirs = global_rows(evidence)
    for batch in differing[:1]:
        divergence = Divergence(batch.step, "batch", next(iter(batch.inputs), None))
        failed = failure("batch", divergence, patterns.batch_findings(batch, evidence.candidate))
        found: set[Pattern] = {"as_many_rows"} if ours == theirs else set()
        if found and not patterns.ranks_read_alike(batch, evidence.candidate):
            found.add("as_many_distinct_rows")
        return dataclasses.replace(failed, patterns=frozenset(found))
    if not comparison.inputs:
        return Check("batch", "not_checked", "the two models were given no input of the same name")
    if ours != theirs and case.has_script:
        summary = (
            f"the global batch has {theirs:g} rows in the candidate and {ours:g} in the baseline, and they are copies "
            f"of the same ones: the {'ranks' if case.has_several_ranks else 'micro-batches'} do not split the data"
        )
        return Check("batch", "error", summary)
    when = "every step at which they were seen" if comparison.unseen_batches else "every step"
    summary = f"the same {', '.join(comparison.inputs)} at {when}"
    summary += ", but for their padding" if comparison.batches else ""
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
    return evidence.sized(failure("outputs", Divergence(step + 1, "forward", name or "output", name), findings))


def _without_outputs(evidence: Evidence, steps: list[int]) -> Evidence:
    output = evidence.comparison["output"]
    compared = output.compared.index_fill(0, torch.tensor(steps) - 1, False)
    distances = evidence.comparison.distances | {"output": dataclasses.replace(output, compared=compared)}
    return dataclasses.replace(evidence, comparison=dataclasses.replace(evidence.comparison, distances=distances))


def _outputs_but_for(evidence: Evidence, batches: list[BatchDifference]) -> Check:
    """Outputs are matched by their inputs, so those of other inputs cannot be compared."""
    if not batches:
        return _check_outputs(evidence)
    outputs = _check_outputs(_without_outputs(evidence, [batch.step for batch in batches]))
    return Check("outputs", "not_checked", _OTHER_FORM) if outputs.verdict == "not_checked" else outputs


def _in_another_form(evidence: Evidence, differing: list[BatchDifference]) -> Check:
    """For inputs that differ, and yet train alike. That shows something only where other data would not have."""
    typical = caught_errors(evidence).nanmedian(1).values
    for batch in differing:
        if not typical[batch.step - 1] <= _SEES_OTHER_DATA:
            why = "the gradient check is too blunt there to tell other padding from other data"
            return Check("batch", "error", f"the batches differ at step {batch.step}, and {why}", too_blunt=True)
    return Check("batch", "not_checked", _FORM_ONLY, notes=(_FORM_ONLY,))


def check_batch_and_outputs(case: Case, evidence: Evidence, loss: Check, gradients: Check) -> tuple[Check, Check]:
    """A script's inputs may differ in form alone: in their padding, in their packing, or in a way that is not known."""
    batches = evidence.comparison.batches
    same_rows = _steps_with_equal(case, lambda data: data.rows)
    differing = [batch for batch in batches if batch.step not in same_rows]
    if not differing:
        return _check_batch(case, evidence, []), _outputs_but_for(evidence, batches)
    first = differing[0]
    agree_before = min((check.divergence.step for check in (loss, gradients) if check.divergence), default=math.inf)
    may_excuse = case.has_script and case.level != "approximate" and gradients.verdict != "not_checked"
    if may_excuse and first.step < agree_before:
        return _in_another_form(evidence, differing), _outputs_but_for(evidence, batches)
    repacked = first.rows[0] != first.rows[1] and first.step in _steps_with_equal(case, lambda data: data.tokens)
    if repacked and first.step == agree_before:
        check = Check("batch", "not_checked", _REPACKED, patterns=frozenset({"repacked"}))
        return check, _outputs_but_for(evidence, batches)
    padded = [batch for batch in batches if batch.step in same_rows]
    return _check_batch(case, evidence, differing), _outputs_but_for(evidence, padded)
