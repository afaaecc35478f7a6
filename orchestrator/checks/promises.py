"""What a feature promises besides equal numbers."""

import math

from orchestrator.checks.finding import Check, Divergence
from orchestrator.checks.numeric.stage_ties import squares_without_copies
from orchestrator.config.schema import Bounds
from orchestrator.record.run import Run
from orchestrator.record.trace import ModelTensors, read_step

# How far above its limit a clipped norm may be, from the error in the norm that it was divided by.
_SLACK = {"fp32": 2e-3, "bf16": 2e-2}


def check_clip_limit(baseline: Run, candidate: Run) -> Check | None:
    """Each side against its own limit, so that a fault which both share is seen too."""
    sides = {
        side: run
        for side, run in (("baseline", baseline), ("candidate", candidate))
        if run.spec.side.train.clip_norm and run.spec.was_asked("train.clip_norm")
    }
    largest = 0.0
    for side, run in sides.items():
        limit, slack = run.spec.side.train.clip_norm or math.inf, _SLACK[run.spec.side.model.dtype]
        model = ModelTensors.of(read_step(run.folder, 0))
        for step in range(1, run.probed_steps + 1):
            norm = float(squares_without_copies(read_step(run.folder, step), model).sum().sqrt())
            largest = max(largest, norm / limit)
            if norm > limit * (1 + slack):
                finding = f"the {side}'s gradient norm is {norm:.4g} after clipping, above train.clip_norm={limit:g}"
                return Check(
                    "clip_limit", "fail", f"step {step}: {finding}", {}, Divergence(step, "clipping"), (finding,)
                )
    return Check("clip_limit", "pass", f"clipped norms reach at most {largest:.1%} of the limit") if sides else None


def check_memory_saving(baseline: Run, candidate: Run, bounds: Bounds) -> Check | None:
    """The bounds are in units of a rank's gradients, so that they hold for a model of any size."""
    if bounds == Bounds():
        return None
    ours, theirs = (max(rank.peak_memory_bytes for rank in run.observed) for run in (baseline, candidate))
    gradients = max(rank.gradient_bytes for rank in baseline.observed)
    saving = (ours - theirs) / gradients
    low, high = bounds.min or 0.0, float("inf") if bounds.max is None else bounds.max
    summary = (
        f"the peak went from {ours / 2**20:.0f} to {theirs / 2**20:.0f} MiB, which saves {saving:.2f} times "
        f"the gradients' {gradients / 2**20:.0f} MiB (asked: {low:g} to {high:g})"
    )
    return Check(
        "memory", "pass" if low <= saving <= high else "fail", summary, {"saving": saving, "saved_bytes": ours - theirs}
    )
