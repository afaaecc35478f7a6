"""Decides whether a pair trains with its dropout."""

from orchestrator.config.schema import Controls
from orchestrator.plan.differences import draw_same_masks
from orchestrator.plan.inputs.reader import Inputs
from orchestrator.plan.placement import Refusal


def keeps_dropout(controls: Controls, baseline: Inputs, candidate: Inputs) -> bool:
    if controls.dropout_off == "auto":
        return draw_same_masks(baseline.side, candidate.side)
    return not controls.dropout_off


def dropout_notes(controls: Controls, baseline: Inputs, candidate: Inputs) -> list[str]:
    """What is turned off in a recipe's model. A script's dropout is not known before it has run."""
    ours, theirs = baseline.model.dropout, candidate.model.dropout
    automatic = controls.dropout_off == "auto"
    if ours != theirs and automatic:
        raise Refusal("skipped", "The sides differ in dropout, and cannot draw the same masks. Give both one layout.")
    if ours != theirs:
        raise Refusal("skipped", "The sides differ in dropout, which controls.dropout_off=true would hide.")
    why = "these two sides cannot draw the same masks" if automatic else "controls.dropout_off is true"
    return [f"dropout is off ({', '.join(ours)}): {why}"] if ours else []
