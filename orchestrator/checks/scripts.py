"""What twinrun does not control in a user's own script, and must not mistake for a fault or for a pass."""

import dataclasses
import itertools
from collections.abc import Iterator

import torch

from orchestrator.checks.numeric.distance import Comparison
from orchestrator.checks.verdict import Check, Divergence
from orchestrator.record.run import Run


def resumed_unasked(roles: dict[str, Run]) -> str | None:
    seen = {role: [rank["checkpoints"] for rank in run.observed] for role, run in roles.items() if run.is_script}
    saved = {path for ranks in seen.values() for rank in ranks for path in rank["saved"]}
    for role, ranks in seen.items():
        sources = [rank["optimizer_from"] or min(saved.intersection(rank["loaded"]), default=None) for rank in ranks]
        if any(sources) and not roles[role].spec["side"]["recipe"]["resumes"]:
            return (
                f"The {role} resumed from {next(filter(None, sources))}, which is another run's. Give the script "
                "{output_dir} to save in, or set recipe.resumes=true if it is meant to start there."
            )
    return None


def incomparable(baseline: Run, candidate: Run, level: str) -> str | None:
    ours, theirs = baseline.precision(), candidate.precision()
    declared = all(run.was_asked("train.precision") for run in (baseline, candidate))
    if ours and theirs and ours != theirs and level != "approximate" and not declared:
        return (
            f"The baseline computed in {ours} and the candidate in {theirs}. If that is meant, say so: "
            f"baseline.train.precision={ours} candidate.train.precision={theirs}."
        )
    return None


def _same_size(checks: list[Check]) -> bool:
    return any(check.name == "batch" and check.details.get("same_size") for check in checks)


def excuse(first: Divergence, baseline: Run, candidate: Run, checks: list[Check]) -> str | None:
    """Why this difference would be there even if the feature were right."""
    skipped = [
        [step for step in run.observed[0]["skipped_before"] if step <= first.step] for run in (baseline, candidate)
    ]
    if skipped[0] != skipped[1]:
        return (
            f"The gradient scaler skipped {len(skipped[0])} of the baseline's batches and {len(skipped[1])} of the "
            f"candidate's by step {first.step}, so the runs cannot be compared. Start it from a lower scale."
        )
    if not (baseline.is_script or candidate.is_script):
        return None

    def draw_apart(fact: str) -> bool:
        ours, theirs = ({rank[fact] for rank in run.observed} - {None} for run in (baseline, candidate))
        return bool(ours and theirs and ours != theirs)

    if first.quantity == "batch" and _same_size(checks) and draw_apart("random_batches"):
        return (
            f"The batches differ from step {first.step}, and the script draws other random numbers for them on each "
            "side, as noise, masking or shuffling do. Draw them for the whole batch from one seed, and then split it."
        )
    forward_seen = any(check.name == "outputs" and check.verdict != "not_checked" for check in checks)
    # Numbers that no module drew may have been drawn after the model's output.
    later = not forward_seen or not baseline.observed[0]["first_random_module"]
    if (first.quantity == "forward" or (later and first.quantity in ("loss", "gradient"))) and draw_apart(
        "random_draws"
    ):
        return (
            f"The forward pass draws random numbers, first in {baseline.first_random_draw}, and these two sides cannot "
            "draw the same ones. Turn dropout and other noise off in the script, or give both sides one layout."
        )
    return None


def hints(first: Divergence, baseline: Run, candidate: Run, checks: list[Check]) -> Iterator[str]:
    if not (baseline.is_script or candidate.is_script):
        return
    ours, theirs = baseline.observed[0], candidate.observed[0]
    if first.quantity == "weights":
        yield "seed the script alike on every rank, or give the candidate the baseline's weights with copy_weights=true"
    if first.quantity == "batch" and _same_size(checks):
        yield (
            "a shuffled order must not depend on the number of ranks: give the DataLoader a seeded generator, or "
            "accelerate a DataLoaderConfiguration(use_seedable_sampler=True)"
        )
    elif first.quantity == "batch" and not any("{micro_batch}" in argument for argument in candidate.spec["args"]):
        yield "if the script takes a batch size for each rank, give it {micro_batch} in recipe.args"
    if first.quantity == "forward" and ours["batch_norm"] and ours["micro_batch"] != theirs["micro_batch"]:
        yield f"likely cause: {ours['batch_norm']} normalises over each micro-batch, and those differ in size"
    for side, run, other in (("baseline", baseline, theirs), ("candidate", candidate, ours)):
        if first.quantity == "forward" and run.observed[0]["random_draws"] and not other["random_draws"]:
            yield f"likely cause: only the {side} draws random numbers, first in {run.first_random_draw}"


def notes(baseline: Run, candidate: Run) -> Iterator[str]:
    ranks = [rank for run in (baseline, candidate) if run.is_script for rank in run.observed]
    if saved := sorted({path for rank in ranks for path in rank["checkpoints"]["saved"]}):
        yield f"the script saved to {saved[0]}, outside {{output_dir}}"
    if skipped := baseline.observed[0]["skipped_before"]:
        yield f"the gradient scaler skipped {len(skipped)} of the baseline's batches, which are not compared"
    if baseline.is_script and baseline.observed[0]["stopped"]:
        yield f"the script was stopped after {baseline.steps} steps"


def clips_unseen(baseline: Run, candidate: Run) -> bool:
    """One side may clip with code of its own, and then its gradients are seen only afterwards."""
    clipping = [bool(run.observed[0]["clipped_steps"]) for run in (baseline, candidate)]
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
        for count in (len(run.observed), *run.observed[0]["backward_passes"][-1:])
    ]
    factors = [1.0]
    for count in filter(None, counts):
        factors = [factor * count**power for factor, power in itertools.product(factors, (0, 1, -1))]
    return min(factors, key=lambda factor: abs(factor * candidate.backward_losses[0] - baseline.backward_losses[0]))


def batches_differ_in_form_only(checks: list[Check]) -> bool:
    """Other padding, or features that were rounded otherwise, change a batch's fingerprint and no gradient."""
    found = {check.name: check for check in checks}
    batch, gradients = found["batch"].divergence, found["gradients"]
    if batch is None or gradients.verdict == "not_checked":
        return False
    return all(check.divergence is None or check.divergence.step > batch.step for check in (gradients, found["loss"]))


def ranks_idle(baseline: Run, candidate: Run, checks: list[Check]) -> str | None:
    """Where the batches were not seen, only the losses can show that the ranks shared the data out."""
    unseen = any(check.name == "batch" and check.verdict == "not_checked" for check in checks)
    for side, run in (("baseline", baseline), ("candidate", candidate)):
        layout, digests = run.spec["side"]["parallelism"], {rank["loss_digest"] for rank in run.observed}
        if unseen and run.is_script and layout["dp_replicate"] * layout["dp_shard"] > 1 and len(digests) == 1:
            return f"No verdict: all the {side}'s ranks got the same losses, so nothing shows that they split the data."
    return None
