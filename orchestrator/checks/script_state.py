"""What a script's training changes or depends on, beside its parameters."""

import math
from collections.abc import Iterator

from orchestrator.checks.case import Case
from orchestrator.checks.verdict import Check, Divergence
from orchestrator.record.observed import Observed

_ROUNDINGS = 100  # that a buffer may be off by, whatever the noise runs show


def _check_settings(ours: Observed, theirs: Observed) -> Iterator[Check]:
    """A small weight decay moves the weights by less than their noise."""
    our_settings, their_settings = set(ours.optimizer_settings), set(theirs.optimizer_settings)
    if our_settings != their_settings and ours.optimizers == theirs.optimizers:
        found = ", ".join(sorted(their_settings - our_settings)) or "no such setting"
        expected = ", ".join(sorted(our_settings - their_settings)) or "no such setting"
        finding = f"the optimizer has {found} against the baseline's {expected}"
        yield Check("optimizer", "fail", finding, {}, Divergence(1, "update"), (finding,))


def _buffer_limit(case: Case, name: str) -> float:
    noise = 0.0
    for sample in case.samples:
        ours, theirs = (run.first_rank.changed_buffers.get(name) for run in (sample.origin, sample.run))
        if ours and theirs:
            noise = max(noise, math.dist(ours, theirs))
    size = math.hypot(*case.baseline.first_rank.changed_buffers[name])
    return case.margin * noise + min(_ROUNDINGS * case.unit, 0.05) * size


def _check_buffers(case: Case) -> Iterator[Check]:
    baseline, candidate = case.baseline.first_rank, case.candidate.first_rank
    ours, theirs = baseline.changed_buffers, candidate.changed_buffers
    if not (names := list(ours | theirs)):
        return
    ways = [(rank.world_size, rank.micro_batch, rank.compute_dtypes) for rank in (baseline, candidate)]
    if ways[0] != ways[1]:
        yield Check("buffers", "not_checked", f"{names[0]} changes in training, and may depend on a rank's own rows")
        return
    for name in names:
        if not (name in ours and name in theirs and math.dist(ours[name], theirs[name]) <= _buffer_limit(case, name)):
            finding = f"the buffer {name} ends up with other values"
            yield Check("buffers", "fail", finding, {}, Divergence(case.baseline.steps, "update", name), (finding,))
            return
    yield Check("buffers", "pass", f"{len(names)} that training changes agree at the end")


def check_script_state(case: Case) -> Iterator[Check]:
    if case.baseline.is_script and case.candidate.is_script:
        yield from _check_settings(case.baseline.first_rank, case.candidate.first_rank)
        yield from _check_buffers(case)
