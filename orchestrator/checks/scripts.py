"""What twinrun does not control in a user's own script, and must not mistake for a fault or for a pass."""

import dataclasses
import itertools
from collections.abc import Iterator

import torch

from orchestrator.checks.finding import Check
from orchestrator.checks.numeric.distance import Comparison
from orchestrator.record.observed import UNNAMED_CHECKPOINT, CheckpointFacts, Observed
from orchestrator.record.run import Run
from orchestrator.record.stages import computes_loss


def _checkpoints(run: Run) -> list[CheckpointFacts]:
    return [rank.checkpoints for segment in run.segments for rank in segment.observed if rank.checkpoints]


def resumed_unasked(roles: dict[str, Run]) -> str | None:
    saved = {path for run in roles.values() for rank in _checkpoints(run) for path in rank.saved}
    for role, run in roles.items():
        for rank in _checkpoints(run):
            source = rank.optimizer_from or min(saved.intersection(rank.loaded), default=None)
            if source == UNNAMED_CHECKPOINT and run.earlier:
                continue  # it was asked to resume, and the checkpoint check says from what
            if source and not run.spec.side.recipe.resumes:
                return (
                    f"The {role} resumed from {source}, which is another run's. Give the script "
                    "{output_dir} to save in, or set recipe.resumes=true if it is meant to start there."
                )
    return None


def incomparable(baseline: Run, candidate: Run, level: str) -> str | None:
    """Why runs that computed in different precisions, which nobody declared, cannot be held to each other."""
    if level == "approximate":
        return None
    ours, theirs = baseline.precision(), candidate.precision()
    declared = all(run.spec.was_asked("train.precision") for run in (baseline, candidate))
    if ours and theirs and ours != theirs and not declared:
        return (
            f"The baseline computed in {ours} and the candidate in {theirs}. If that is meant, say so: "
            f"baseline.train.precision={ours} candidate.train.precision={theirs}."
        )
    in_tf32 = [any(rank.tf32 for rank in run.observed) for run in (baseline, candidate)]
    if in_tf32[0] != in_tf32[1] and {ours, theirs} <= {"fp32", None}:
        return (
            f"Only the {'baseline' if in_tf32[0] else 'candidate'} computed in TF32. If that is meant, set "
            "checks.level=approximate. If not, set env.NVIDIA_TF32_OVERRIDE=0."
        )
    return None


def batches_have_one_size(checks: list[Check]) -> bool:
    return any("as_many_distinct_rows" in check.patterns for check in checks)


def outputs_were_seen(checks: list[Check]) -> bool:
    return any(check.name == "outputs" and check.verdict != "not_checked" for check in checks)


def _kernel_notes(ours: Observed, theirs: Observed) -> Iterator[str]:
    def show(kinds: list[str] | None) -> str:
        return " and ".join(kinds or ["none"])

    if ours.device == "cuda" and ours.attention_kernels != theirs.attention_kernels:
        yield (
            f"the fused attention kernel was {show(ours.attention_kernels)} in the baseline and "
            f"{show(theirs.attention_kernels)} in the candidate"
        )
    if ours.tf32_allowed != theirs.tf32_allowed and not (ours.tf32 or theirs.tf32):
        yield (
            f"torch's flags allow TF32 for {show(ours.tf32_allowed)} in the baseline and {show(theirs.tf32_allowed)} "
            "in the candidate. It was held off, in all but Triton's kernels; env.NVIDIA_TF32_OVERRIDE=1 lets it on"
        )


def notes(baseline: Run, candidate: Run) -> Iterator[str]:
    if skipped := baseline.skipped_before:
        yield f"the gradient scaler skipped {len(skipped)} of the baseline's batches, which are not compared"
    if baseline.first_rank.stopped:
        yield f"the script was stopped after {baseline.steps} steps"
    if clips_unseen(baseline, candidate):
        yield "only one side clips through torch's functions, so the gradients are compared after clipping"
    if stood_in := {what for run in (baseline, candidate) for rank in run.observed for what in rank.stood_in_for or ()}:
        yield f"the CPU bridge stood in for {', '.join(sorted(stood_in, key=str.lower))}"
    yield from _kernel_notes(baseline.first_rank, candidate.first_rank)


def clips_unseen(baseline: Run, candidate: Run) -> bool:
    """Whether one side may clip with code of its own. Its gradients are then seen only afterwards."""
    clipping = [bool(run.first_rank.clipped_steps) for run in (baseline, candidate)]
    return baseline.is_script and candidate.is_script and clipping[0] != clipping[1]


def after_clipping(comparison: Comparison) -> Comparison:
    clipped = comparison["clipping"]
    unhashed = dataclasses.replace(clipped, same_bits=torch.ones_like(clipped.same_bits))
    return dataclasses.replace(comparison, distances=comparison.distances | {"gradient": unhashed})


def loss_factor(baseline: Run, candidate: Run) -> float:
    """A script may divide by the number of ranks or micro-batches before backward or after it. The gradients tell
    whether it did so rightly, so the loss that backward saw is compared up to such a factor."""
    if not (baseline.backward_losses and candidate.backward_losses):
        return 1.0
    counts = [
        count
        for run in (baseline, candidate)
        for count in (sum(map(computes_loss, run.observed)), *run.first_rank.backward_passes[-1:])
    ]
    factors = [1.0]
    for count in filter(None, counts):
        factors = [factor * count**power for factor, power in itertools.product(factors, (0, 1, -1))]
    return min(factors, key=lambda factor: abs(factor * candidate.backward_losses[0] - baseline.backward_losses[0]))


def ranks_idle(baseline: Run, candidate: Run, checks: list[Check]) -> str | None:
    """Where the batches were not seen, only the losses can show that the ranks shared the data out."""
    unseen = any(check.name == "batch" and check.verdict == "not_checked" for check in checks)
    for side, run in (("baseline", baseline), ("candidate", candidate)):
        digests = {rank.loss_digest for rank in run.observed if computes_loss(rank)}
        if unseen and run.is_script and run.spec.side.parallelism.data_ranks > 1 and len(digests) == 1:
            return f"No verdict: all the {side}'s ranks got the same losses, so nothing shows that they split the data."
    return None
