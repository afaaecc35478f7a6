"""What differs between the two sides, and what follows from that."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from orchestrator.config import trees
from orchestrator.config.schema import Level
from orchestrator.config.side import Side
from orchestrator.plan.layout import segments
from orchestrator.plan.spec import RunSpec
from orchestrator.secrets import HIDDEN

Settings = dict[str, Any]  # as in a run's spec.json
Differences = dict[str, tuple[Any, Any]]

_CHANGE_NUMBERS = {"train.precision", "model.dtype", "parallelism.fp8"}
_KEEP_BITS = {
    "train.activation_checkpointing",
    "train.checkpoint_classes",
    "train.optimizer_in_backward",
    "checkpoint.at",
    "checkpoint.audit",
}
_NO_DIFFERENCE = ("rename", "accelerate_config", "trackers", "uploads", "resumes")
_CHOOSE_CODE = ("python", "env.PYTHONPATH", "env.PYTHONHOME")
_UNSEEN = ("train.args.", "env.", "model.config.", "recipe.args", "accelerate_config.")
# These follow from keys of the same meaning, to which the ranks are held.
_TRANSLATED = re.compile(
    r"accelerate_config\.(distributed_type|num_processes|mixed_precision|parallelism_config.*"
    r"|dynamo_config.dynamo_backend|fsdp_config.fsdp_(version|activation_checkpointing))"
)


def _keys(settings: Settings) -> dict[str, Any]:
    side = settings["side"]
    model = {key: value for key, value in side["model"].items() if key != "overrides"}
    own = {"accelerate_config": settings["own_accelerate_config"] or {}}
    recipe = {key: value for key, value in side["recipe"].items() if key not in _NO_DIFFERENCE}
    return trees.flatten(side | own | {"recipe": recipe, "model": model | {"config": settings["model"]["config"]}})


def differences(baseline: RunSpec, candidate: RunSpec) -> Differences:
    """Secrets count too, although a run's settings hide them."""
    ours, theirs = (
        spec.settings | {"side": spec.settings["side"] | {"env": spec.side.env}} for spec in (baseline, candidate)
    )
    return recorded_differences(ours, theirs)


def recorded_differences(baseline: Settings, candidate: Settings) -> Differences:
    ours, theirs = _keys(baseline), _keys(candidate)
    return {
        key: (HIDDEN, HIDDEN) if trees.is_secret(key) else (ours.get(key), theirs.get(key))
        for key in ours | theirs
        if ours.get(key) != theirs.get(key) and not _TRANSLATED.fullmatch(key)
    }


def default_level(differing: Differences, baseline: Settings, candidate: Settings) -> Level:
    policies = [values for key, values in differing.items() if key.startswith("fsdp.mixed_precision")]
    narrowed = baseline["side"]["train"]["precision"] == "fp32" and any(
        {"bf16", "fp16"} & set(values) for values in policies
    )
    # fp8 scales by each rank's own tensors, so with it on, any change of layout changes the numbers.
    under_fp8 = candidate["side"]["parallelism"]["fp8"] and not differing.keys() <= _KEEP_BITS
    if narrowed or under_fp8 or differing.keys() & _CHANGE_NUMBERS:
        return "approximate"
    # GPU kernels are not all deterministic, so equal bits cannot be expected of them unasked.
    return (
        "exact"
        if baseline["device"] == candidate["device"] == "cpu" and differing and differing.keys() <= _KEEP_BITS
        else "rounding"
    )


def unproven(differing: Differences) -> list[str]:
    """Keys whose effect no rank can observe, so that a pass does not show that they were on."""
    return [key for key in differing if key.startswith(_UNSEEN) and key not in _CHOOSE_CODE]


def two_environments(differing: Differences) -> bool:
    return any(key in differing for key in _CHOOSE_CODE)


def draw_same_masks(baseline: Side, candidate: Side) -> bool:
    """Dropout masks match when each rank draws the same shapes in the same order from the same kernels."""

    def draws(side: Side) -> tuple[Any, ...]:
        layout, train = side.parallelism, side.train
        kernels = side.recipe.name, side.model.attention, train.compile, train.precision
        return layout.data_ranks, layout.tp, layout.cp, layout.ep, train.grad_accum, *kernels

    return len({draws(segment) for side in (baseline, candidate) for segment, _ in segments(side)}) == 1


def described(settings: Settings) -> dict[str, Any]:
    """What a run was asked, free of this machine's paths, and of defaults, to which a later release may add."""
    defaults = trees.flatten(dataclasses.asdict(Side()))
    found = _keys(settings) | {"data.digest": settings["data_digest"], "stop_at": settings["stop_at"]}
    for key in ("recipe.path", "data.path", "model.path"):
        found[key] = Path(found[key]).name if found[key] and Path(found[key]).is_absolute() else found[key]
    return {key: value for key, value in found.items() if value != defaults.get(key)}
