"""Whether a candidate that is still training has failed beyond doubt, so that the rest of it is not worth running.

This only decides when to stop. The verdict comes from the steps that the run has finished by then.
"""

import dataclasses
from pathlib import Path

import torch

from orchestrator.checks.case import Case
from orchestrator.checks.evidence import Evidence, weigh
from orchestrator.checks.numeric.distance import compare
from orchestrator.checks.obstacles import has_kinks, have_parted
from orchestrator.checks.sensitivity import blindness
from orchestrator.record import files


def _merged_steps(folder: Path, at_most: int) -> int:
    return next((step for step in range(at_most, 0, -1) if (folder / files.probe_step(step)).exists()), 0)


def _steps_over(evidence: Evidence) -> torch.Tensor:
    """A script that clips with code of its own shows other gradients than one that does not, and is no less right."""
    gradient, clipping = evidence.comparison["gradient"], evidence.comparison["clipping"]
    baseline_clipped = (gradient.norm != clipping.norm).any(1)
    candidate_clipped = (gradient.other_norm != clipping.other_norm).any(1)
    gradients = evidence.over("gradient").any(1) & (baseline_clipped == candidate_clipped)
    return gradients | evidence.over("clipping").any(1) | evidence.over("update").any(1)


def has_failed_so_far(case: Case, written_in: Path, step: int) -> bool:
    """The candidate is in this step, and writes in this folder. The baseline's facts stand in for its own."""
    steps = _merged_steps(written_in, step)
    if not steps or (case.level == "rounding" and has_kinks(case.baseline)):
        return False
    so_far = dataclasses.replace(case.baseline, folder=written_in, probed_steps=steps)
    evidence = weigh(case, compare(case.baseline, so_far))
    over = _steps_over(evidence).nonzero()[:, 0].tolist()
    return bool(over) and not have_parted(blindness(evidence)[: over[0]])
