"""What DeepSpeed does by design that a side without it does not."""

import dataclasses
from collections.abc import Iterator

from orchestrator.checks.numeric.distance import Comparison
from orchestrator.checks.numeric.limits import Limits, resolution
from orchestrator.record.run import Run

# The most that rounding to the type moves a number, relative to it.
_ROUNDING = {"bf16": 2.0**-8, "fp16": 2.0**-11}


def _master_weights_rounded_to(baseline: Run, candidate: Run) -> str | None:
    """DeepSpeed casts a model first, and copies its master weights from that. None if both sides do alike."""
    first_ranks = (run.segments[0].observed[0] for run in (baseline, candidate))
    dtypes = {rank.zero.compute_dtype if rank.zero else "fp32" for rank in first_ranks}
    return next((dtype for dtype in _ROUNDING if dtype in dtypes and len(dtypes) > 1), None)


def allowing_rounded_start(limits: Limits, comparison: Comparison, baseline: Run, candidate: Run) -> Limits:
    if limits.bits or not (dtype := _master_weights_rounded_to(baseline, candidate)):
        return limits
    weights = comparison["weights"]
    allowed = (_ROUNDING[dtype] * weights.norm + resolution(weights)).maximum(limits.error["weights"])
    return dataclasses.replace(limits, error=limits.error | {"weights": allowed})


def notes(baseline: Run, candidate: Run) -> Iterator[str]:
    if dtype := _master_weights_rounded_to(baseline, candidate):
        yield f"DeepSpeed rounds the initial weights to {dtype}, so the sides' may differ by that rounding"


def _steps_before_training(run: Run) -> bool:
    zero = run.first_rank.zero
    return zero is not None and zero.stage == 0 and zero.compute_dtype != "fp32"


def likely_causes(quantity: str, baseline: Run, candidate: Run) -> Iterator[str]:
    for side, run, other in (("baseline", baseline, candidate), ("candidate", candidate, baseline)):
        ours, theirs = run.first_rank, other.first_rank
        if quantity in ("weights", "update") and _steps_before_training(run) and not _steps_before_training(other):
            yield (
                f"in the {side}, DeepSpeed's stage 0 in low precision steps the optimizer once with zero gradients "
                "before training, which decays the weights and leaves Adam's bias correction one step ahead"
            )
        if not (run.is_script and ours.zero and not theirs.zero):
            continue
        if quantity == "weights" and ours.zero.stage == 3:
            yield (
                "a model that is partitioned as it is made, as it is under deepspeed.zero.Init or after "
                "TrainingArguments, may draw other random weights"
            )
        one_side_clips = bool(ours.zero.clip_norm) != bool(theirs.clipped_steps)
        if quantity == "clipping" or (one_side_clips and quantity in ("gradient", "grad_norm")):
            yield (
                f"in the {side}, DeepSpeed clips by its config's gradient_clipping, which is {ours.zero.clip_norm:g}, "
                "whatever the script's own code asks for; train.clip_norm sets it in the config that twinrun writes"
            )
