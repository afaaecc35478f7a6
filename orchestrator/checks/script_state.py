"""What a script's training changes or depends on, beside its parameters."""

import functools
import math
from collections.abc import Callable, Iterator

from orchestrator.checks.case import Case
from orchestrator.checks.numeric.noise import UNITS
from orchestrator.checks.verdict import Check, Divergence
from orchestrator.record.observed import Observed
from orchestrator.record.run import Run

_ROUNDINGS = 100  # that a buffer may be off by, whatever the noise runs show


def _check_settings(ours: Observed, theirs: Observed) -> Iterator[Check]:
    """A small weight decay moves the weights by less than their noise."""
    our_settings, their_settings = set(ours.optimizer_settings), set(theirs.optimizer_settings)
    if our_settings != their_settings and ours.optimizers == theirs.optimizers:
        found = ", ".join(sorted(their_settings - our_settings)) or "no such setting"
        expected = ", ".join(sorted(our_settings - their_settings)) or "no such setting"
        finding = f"the optimizer has {found} against the baseline's {expected}"
        yield Check("optimizer", "fail", finding, {}, Divergence(1, "update"), (finding,))


def changed_buffers(run: Run) -> dict[str, list[float]]:
    """The buffers that training changed, each as it left them."""
    return {name: sketch for segment in run.segments for name, sketch in segment.observed[0].changed_buffers.items()}


def split_alike(case: Case) -> bool:
    """Whether rank 0 has the same rows, in the same micro-batches and precision, on both sides."""
    ours, theirs = (run.first_rank for run in (case.baseline, case.candidate))
    return all(getattr(ours, fact) == getattr(theirs, fact) for fact in ("world_size", "micro_batch", "compute_dtypes"))


def _agree(case: Case, sketch_of: Callable[[Run], list[float] | None], rounding: float) -> bool:
    ours, theirs = sketch_of(case.baseline), sketch_of(case.candidate)
    if not (ours and theirs):
        return False
    repeats = filter(None, (sketch_of(sample.run) for sample in case.samples))
    noise = max((math.dist(ours, again) for again in repeats), default=0.0)
    return math.dist(ours, theirs) <= case.margin * noise + rounding * math.hypot(*ours)


def _buffer(name: str, run: Run) -> list[float] | None:
    return changed_buffers(run).get(name)


def _all_buffers(step: int, run: Run) -> list[float] | None:
    for segment in run.segments:
        for sketch in (segment.observed[0].buffers_by_step or [])[step - segment.spec.first_step :][:1]:
            return sketch
    return None


def _first_other_buffers(case: Case) -> int | None:
    """The first step after which the buffers differ, where that was recorded."""
    if not any(run.first_rank.buffers_by_step for run in case.sides.values()):
        return None
    steps = range(1, min(case.baseline.steps, case.candidate.steps) + 1)
    rounding = _ROUNDINGS * UNITS["fp32"]
    return next((step for step in steps if not _agree(case, functools.partial(_all_buffers, step), rounding)), None)


def _other_buffer(case: Case, name: str) -> Check:
    findings, divergence = (
        [f"the buffer {name} ends up with other values"],
        Divergence(case.baseline.steps, "update", name),
    )
    if step := _first_other_buffers(case):
        findings[0] += f", and the buffers differ from step {step} on"
        divergence = Divergence(step, "forward", name)
    ours, theirs = (bool(run.first_rank.recomputed_modules) for run in (case.baseline, case.candidate))
    if ours != theirs:
        findings.append("a module that activation checkpointing recomputes updates its buffers a second time")
    return Check("buffers", "fail", findings[0], {}, divergence, tuple(findings))


def _check_buffers(case: Case) -> Iterator[Check]:
    names = list(changed_buffers(case.baseline) | changed_buffers(case.candidate))
    if not names or case.baseline.steps != case.candidate.steps:
        return
    if not split_alike(case):
        yield Check("buffers", "not_checked", f"{names[0]} changes in training, and may depend on a micro-batch's rows")
        return
    for name in names:
        if not _agree(case, functools.partial(_buffer, name), min(_ROUNDINGS * case.unit, 0.05)):
            yield _other_buffer(case, name)
            return
    yield Check("buffers", "pass", f"{len(names)} that training changes agree at the end")


def check_script_state(case: Case) -> Iterator[Check]:
    if case.baseline.is_script and case.candidate.is_script:
        yield from _check_settings(case.baseline.first_rank, case.candidate.first_rank)
        yield from _check_buffers(case)
