"""What a script's training changes or depends on, beside its parameters."""

import math
from collections.abc import Iterator

from orchestrator.checks.numeric.noise import Sample
from orchestrator.checks.verdict import Check, Divergence
from orchestrator.record.run import Run

_ROUNDINGS = 100  # that a buffer may be off by, whatever the noise runs show


def _check_settings(baseline: Run, candidate: Run) -> Iterator[Check]:
    """A small weight decay moves the weights by less than their noise."""
    ours, theirs = (set(run.observed[0]["optimizer_settings"]) for run in (baseline, candidate))
    if ours != theirs and baseline.observed[0]["optimizers"] == candidate.observed[0]["optimizers"]:
        shown = [", ".join(sorted(one - other)) or "no such setting" for one, other in ((theirs, ours), (ours, theirs))]
        finding = f"the optimizer has {shown[0]} against the baseline's {shown[1]}"
        yield Check("optimizer", "fail", finding, {}, Divergence(1, "update"), (finding,))


def _check_buffers(baseline: Run, candidate: Run, noise: list[Sample], margin: float, unit: float) -> Iterator[Check]:
    ours, theirs = (run.observed[0]["changed_buffers"] for run in (baseline, candidate))
    if not (names := list(ours | theirs)):
        return
    if any(
        baseline.observed[0][fact] != candidate.observed[0][fact]
        for fact in ("world_size", "micro_batch", "compute_dtypes")
    ):
        yield Check("buffers", "not_checked", f"{names[0]} changes in training, and may depend on a rank's own rows")
        return
    for name in names:
        if name in ours and name in theirs:
            seen = ([run.observed[0]["changed_buffers"].get(name) for run in (one.origin, one.run)] for one in noise)
            moved = (math.dist(*both) for both in seen if all(both))
            limit = margin * max(moved, default=0.0) + min(_ROUNDINGS * unit, 0.05) * math.hypot(*ours[name])
            if math.dist(ours[name], theirs[name]) <= limit:
                continue
        finding = f"the buffer {name} ends up with other values"
        yield Check("buffers", "fail", finding, {}, Divergence(baseline.steps, "update", name), (finding,))
        return
    yield Check("buffers", "pass", f"{len(names)} that training changes agree at the end")


def check_script_state(
    baseline: Run, candidate: Run, noise: list[Sample], *, margin: float, unit: float
) -> Iterator[Check]:
    if baseline.is_script and candidate.is_script:
        yield from _check_settings(baseline, candidate)
        yield from _check_buffers(baseline, candidate, noise, margin, unit)
