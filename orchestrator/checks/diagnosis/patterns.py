"""The patterns in a failure that an expert would name."""

from collections.abc import Iterator
from typing import Any

import torch

from orchestrator.checks.numeric.distance import BatchDifference, Comparison, Distance
from orchestrator.checks.numeric.limits import RESOLUTION, fitted_scale

Spec = dict[str, Any]

_FRACTIONS = {2: "half", 3: "a third", 4: "a quarter", 8: "an eighth"}


def _counts(spec: Spec) -> dict[str, int]:
    layout = spec["side"]["parallelism"]
    counts = {axis: layout[axis] for axis in ("cp", "tp", "ep", "dp_shard", "dp_replicate")}
    return counts | {"grad_accum": spec["side"]["train"]["grad_accum"]}


def fraction(factor: float) -> str | None:
    return next((words for divisor, words in _FRACTIONS.items() if abs(factor * divisor - 1) < 0.01), None)


def ranks_sharing_rows(spec: Spec) -> int:
    """Those of tp or ep each see the same whole rows."""
    layout = spec["side"]["parallelism"]
    return spec["world_size"] // (layout["dp_replicate"] * layout["dp_shard"] * layout["cp"])


def describe_factor(factor: float, baseline: Spec, candidate: Spec) -> str:
    """`2.000 times the baseline's, which is cp`."""
    digits = 3 if abs(factor - 1) > 5e-3 else 6
    words = f"{factor:.{digits}f} times the baseline's"
    ratios = {name: count / _counts(baseline)[name] for name, count in _counts(candidate).items()}
    for candidates in (ratios, {"the world size": candidate["world_size"] / baseline["world_size"]}):
        matches = [
            f"{prefix}{name}"
            for name, ratio in candidates.items()
            for prefix, value in (("", ratio), ("1/", 1 / ratio))
            if ratio != 1 and abs(factor / value - 1) < 0.01
        ]
        if matches:
            return f"{words}, which is {' or '.join(matches)}"
    return words


def common_factor(distance: Distance, limit: torch.Tensor, step: int, among: torch.Tensor) -> float | None:
    """The factor by which all these tensors differ, if that explains the whole difference."""
    weights = (among / limit**2).where(limit > 0, 0.0)
    factor = float(fitted_scale(distance, weights)[step])
    squared = distance.other_norm[step] ** 2 - 2 * factor * distance.dot[step] + (factor * distance.norm[step]) ** 2
    explained = squared.clamp(min=0).sqrt() <= limit[step] * max(1.0, abs(factor))
    return factor if explained[among].all() and abs(factor - 1) > 2 * RESOLUTION else None


def batch_findings(batch: BatchDifference, candidate: Spec) -> Iterator[str]:
    where = f" in {', '.join(batch.inputs)}" if batch.inputs else ""
    ours, theirs = batch.rows
    sizes = f": the global batch has {theirs} distinct rows against the baseline's {ours}" if ours != theirs else ""
    yield f"the batches differ from step {batch.step}{where}{sizes}"
    layout = candidate["side"]["parallelism"]
    ranks = layout["dp_replicate"] * layout["dp_shard"]
    if ranks > 1 and theirs * ranks == ours:
        yield f"its {ranks} ranks read the same data"
    else:
        yield f"of the baseline's {ours} rows, {batch.shared_rows} are among the candidate's"


def forward_order(comparison: Comparison) -> list[int]:
    """The parameters in the order in which the forward pass uses them; as declared, where that was not seen."""
    finished = {name: place for place, name in enumerate(comparison["module"].names)}
    places, place = [], 0
    for name in comparison["gradient"].names:
        place = finished.get(name.rpartition(".")[0], place)
        places.append(place)
    return sorted(range(len(places)), key=places.__getitem__)


def context_findings(quantity: str, baseline: Spec, candidate: Spec) -> Iterator[str]:
    """What the two configs suggest about a difference that starts in this quantity."""
    sides = baseline["side"], candidate["side"]
    data = sides[1]["data"]
    if quantity == "forward" and any(side["parallelism"]["cp"] > 1 for side in sides):
        if data["padding"] == "left":
            yield (
                "likely cause: context parallelism drops the attention mask, so with data.padding=left "
                "real tokens attend to the padding before them"
            )
        if data["packing"]:
            yield (
                "likely cause: context parallelism drops the attention mask, so with data.packing=true "
                "the documents in a row attend to each other"
            )
    recomputed = sides[0]["train"]["activation_checkpointing"] != sides[1]["train"]["activation_checkpointing"]
    if quantity == "gradient" and recomputed:
        dropout = [key for key, value in candidate["model"]["config"].items() if "drop" in key and value]
        cause = f"draws new dropout masks ({', '.join(dropout)})" if dropout else "differs from the first"
        yield f"likely cause: the forward pass agrees, so the one that activation checkpointing recomputes {cause}"
    sharded_fsdp1 = sides[1]["fsdp"]["version"] == 1 and sides[1]["fsdp"]["state_dict_type"] == "sharded"
    if quantity == "checkpoint" and sharded_fsdp1 and sides[1]["recipe"]["name"] == "trainer":
        yield (
            "likely cause: accelerate loads a sharded FSDP1 checkpoint into a fresh optimizer's state dict, "
            "which is empty; fsdp.state_dict_type=full is not affected"
        )
    if quantity == "loss":
        yield "the model's outputs agree, so look at how the loss is normalised and how the labels are aligned"
