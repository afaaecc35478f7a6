"""Tells a difference that other random numbers in the forward pass would bring about from a fault."""

from orchestrator.checks.verdict import Check, Divergence, Judgement
from orchestrator.plan.differences import draw_same_masks
from orchestrator.record.run import Run

_SPOILED = ("forward", "loss", "gradient")  # a branch that starts at zero, as LoRA's does, hides its masks till then


def _first_draws(run: Run) -> set[int | None]:
    """The first release recorded only a digest of all the draws."""
    return {rank.first_draws or rank.random_draws for rank in run.segments[0].observed} - {None}


def _draw_apart(baseline: Run, candidate: Run) -> bool:
    """Whether both sides draw, and other numbers from the start. Sides that part later have lost their state."""
    ours, theirs = _first_draws(baseline), _first_draws(candidate)
    if not (ours and theirs):
        return False
    # Some kernels take as much from the generator for a mask of any size.
    other_shapes = baseline.first_rank.micro_batch != candidate.first_rank.micro_batch
    return ours != theirs or (other_shapes and baseline.first_rank.first_random_module is not None)


def other_draws(first: Divergence, baseline: Run, candidate: Run, checks: list[Check]) -> Judgement | None:
    """The error of a pair that would differ here even if the feature were right."""
    if any(check.name == "dropout" and check.verdict == "fail" for check in checks):
        return None
    if baseline.is_script or candidate.is_script:
        apart = _draw_apart(baseline, candidate)
    else:
        apart = bool(_first_draws(baseline)) and not draw_same_masks(baseline.spec.side, candidate.spec.side)
    if not (apart and first.quantity in _SPOILED):
        return None
    if baseline.spec.dropout_off:
        mend = "They are not dropout's, which is off. Turn them off in the script"
    else:
        mend = "If they are dropout's, set controls.dropout_off=true. Otherwise turn them off"
    reason = (
        f"The forward pass draws random numbers, first in {baseline.first_random_draw}, and these two sides cannot "
        f"draw the same ones. {mend}, or give both sides one layout."
    )
    return Judgement("error", reason, unshared="dropout")
