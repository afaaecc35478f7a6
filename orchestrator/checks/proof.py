"""Proof that the feature was on: what each rank was seen to do, against what was asked of it."""

import fnmatch
import itertools
import re
from collections.abc import Iterator
from typing import Any

from orchestrator.checks.verdict import Check
from orchestrator.record.run import Run

Facts = dict[str, Any]
Claims = Iterator[tuple[str, Any, Any]]  # a setting, the value that was asked for, and the value that was seen
_ALSO_SET_BY = {"fsdp.reshard_after_forward": "fsdp.sharding"}


def _layout_claims(spec: Facts, seen: Facts) -> Claims:
    layout, unsharded = spec["side"]["parallelism"], spec["side"]["fsdp"]["sharding"] == "none"
    yield "the world size", spec["world_size"], seen["world_size"]
    yield "device", spec["device"], seen.get("device", spec["device"])
    yield "parallelism.cp", [layout["cp"]], seen["cp"] or [1]
    if layout["cp"] > 1:
        yield "parallelism.cp_comm", [layout["cp_comm"]], seen["cp_comm"]
    if not spec["own_accelerate_config"] or not spec["side"]["fsdp"]["version"]:  # whose FSDP options are its own
        yield "parallelism.dp_shard x cp", 1 if unsharded else layout["dp_shard"] * layout["cp"], seen["shard"]
        if spec["asked"] is None or seen["replicate"] > 1:  # a script may reduce its gradients by hand
            yield "parallelism.dp_replicate", layout["dp_shard" if unsharded else "dp_replicate"], seen["replicate"]
    if version := spec["side"]["fsdp"]["version"]:
        yield "fsdp.version", version, seen["fsdp_version"]
    yield "parallelism.tp", layout["tp"], seen["tp"]
    yield "parallelism.ep", layout["ep"], seen["ep"]
    if (parts := layout["tp_layers"]) is not None:
        covers = [[fnmatch.fnmatchcase(f".{name}.", f"*.{part}.*") for part in parts] for name in seen["tp_modules"]]
        yield "tp outside parallelism.tp_layers", False, not all(map(any, covers))
        for index, part in enumerate(parts):
            yield f"tp in {part}", True, any(row[index] for row in covers)
    yield "parallelism.fp8", layout["fp8"], seen["fp8"] is not None
    if layout["fp8"]:
        yield "parallelism.fp8_scaling", layout["fp8_scaling"], seen["fp8"]["scaling"]
        yield "parallelism.fp8_all_gather", layout["fp8_all_gather"], seen["fp8"]["all_gather"]


def _fsdp_claims(spec: Facts, seen: Facts) -> Claims:
    asked, found = spec["side"]["fsdp"], seen["fsdp"]
    if not asked["version"]:
        return
    yield "fsdp.reshard_after_forward", spec["reshard_after_forward"], found["reshard_after_forward"]
    yield "fsdp.use_orig_params", asked["use_orig_params"] is not False, found["use_orig_params"]
    yield "fsdp.offload", asked["offload"], found["offload"]
    yield f"fsdp.wrap={asked['wrap']} (wrapping inner modules)", asked["wrap"] != "none", found["units"] > 1
    for name in asked["wrap_classes"] or ():
        yield f"fsdp.wrap_classes (wrapping {name})", True, name in found["wrapped"]
    for kind, dtype in asked["mixed_precision"].items():
        if dtype:
            yield f"fsdp.mixed_precision.{kind}", dtype, found["mixed_precision"][kind]


def _training_claims(spec: Facts, seen: Facts) -> Claims:
    model, train = spec["side"]["model"], spec["side"]["train"]
    # A script's epoch may end with a shorter step, and its loss may take several forward passes.
    accumulated = seen["grad_accum"] if spec["asked"] is None else seen["backward_passes"][-1:]
    yield "train.grad_accum", [train["grad_accum"]], accumulated
    yield "the micro-batch", [spec["micro_batch"]], seen["micro_batch"]
    if seen["shard"] * seen["replicate"] > 1:
        synced = train["grad_accum"] if train["sync_each_micro_batch"] else 1
        yield "train.sync_each_micro_batch (the number of synced micro-batches)", [synced], seen["synced_micro_batches"]
    # A model may keep a few layers, such as its router, in fp32.
    lower = [dtype for dtype in seen["compute_dtypes"] if dtype != "fp32"]
    if seen["compute_dtypes"] or not seen["compiled_graphs"]:  # which hide their modules
        yield "train.precision", [train["precision"]], lower or seen["compute_dtypes"]
    yield "model.dtype", model["dtype"], min(seen["parameter_dtypes"])
    yield "model.attention", model["attention"], seen["attention"]
    yield "train.activation_checkpointing", train["activation_checkpointing"], seen["recomputed_modules"] > 0
    if train["checkpoint_classes"]:
        yield "train.checkpoint_classes", sorted(set(train["checkpoint_classes"])), seen["recomputed_classes"]
    for kind in ("norm", "value"):
        if train[f"clip_{kind}"]:
            yield f"train.clip_{kind}", True, seen["clipped_steps"] == seen["steps"] and kind in seen["clipped_by"]
    if "optim" not in train["args"]:
        yield "train.optimizer", [train["optimizer"]], seen["optimizers"]
    yield "train.optimizer_in_backward", train["optimizer_in_backward"], seen["optimizer_steps_in_backward"] > 0
    first_compiled = max(train["compile_from_step"], spec["first_step"])
    compiles = train["compile"] and first_compiled <= spec["last_step"]
    yield "train.compile", compiles, seen["compiled_graphs"] > 0
    if compiles:
        yield "train.compile_from_step", first_compiled, seen["compiled_from_step"]
        yield "train.compile_backend=inductor", train["compile_backend"] == "inductor", seen["inductor"]
    if train["process_group_timeout"]:
        yield "train.process_group_timeout", [train["process_group_timeout"]], seen["group_timeouts"]


def _claims(spec: Facts, seen: Facts) -> Claims:
    """A script is held to its layout, and to no other key unless that was set."""
    yield from _layout_claims(spec, seen)
    steps = "train.steps", spec["last_step"] - spec["first_step"] + 1, seen["steps"]
    for claim in itertools.chain([steps], _fsdp_claims(spec, seen), _training_claims(spec, seen)):
        key = re.split("[ =]", claim[0])[0]
        if spec["asked"] is None or {key, _ALSO_SET_BY.get(key)} & set(spec["asked"]):
            yield claim


def _show(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return (" and ".join(map(str, value)) if isinstance(value, list) else str(value or "")) or "none"


def _problem(spec: Facts, observed: list[Facts]) -> str | None:
    for rank, seen in enumerate(observed):
        if not seen["steps"] and seen["steps_of_no_model"]:
            return f"rank {rank}'s optimizer stepped, but no nn.Module was seen to be called with gradients on"
        if not seen["steps"]:
            return f"rank {rank} took no optimizer step (of a torch.optim.Optimizer, in its own process)"
        for setting, asked, found in _claims(spec, seen):
            if asked != found:
                hint = " (cpu_bridge is off)" if spec["device"] == "cpu" and not seen["cpu_bridge"] else ""
                if setting == "train.grad_accum" and spec["asked"] and "{grad_accum}" not in " ".join(spec["args"]):
                    hint = " (recipe.args has no {grad_accum})"
                return f"{setting} was to be {_show(asked)}, but on rank {rank} it was {_show(found)}{hint}"
    return None


def describe(seen: dict[str, Any]) -> str:
    parts = [f"{seen['world_size']} {seen['backend']} ranks" if seen["world_size"] > 1 else "1 rank"]
    parts += [f"{axis}={seen[axis]}" for axis in ("replicate", "shard", "tp", "ep") if seen[axis] > 1]
    if seen["fsdp_version"]:
        parts.append(f"FSDP{seen['fsdp_version']}")
    if seen["ring_attention_calls"]:
        parts.append(f"{seen['ring_attention_calls']} ring attention calls ({_show(seen['cp_comm'])})")
    if max(seen["backward_passes"]) > 1:
        parts.append(f"{_show(seen['backward_passes'])} micro-batches a step")
    if seen["recomputed_modules"]:
        parts.append(f"{seen['recomputed_modules']} recomputed modules")
    if fp8 := seen["fp8"]:
        kernels = "emulated" if fp8["emulated"] else "real kernels"
        left = ", ".join(fp8["unconverted"]) or "none"
        parts.append(f"{fp8['converted']} {fp8['scaling']} fp8 layers ({kernels}; not converted: {left})")
    if seen["compiled_graphs"]:
        parts.append(f"{seen['compiled_graphs']} compiled graphs from step {seen['compiled_from_step']}")
    if seen["optimizer_steps_in_backward"]:
        parts.append(f"{seen['optimizer_steps_in_backward']} optimizer steps inside backward")
    return ", ".join(
        [
            *parts,
            f"{_show(seen['compute_dtypes'] or 'precision not seen')} on {seen.get('device', 'a device not seen')}",
        ]
    )


def check_feature(baseline: Run, candidate: Run) -> Check:
    for side, run in (("baseline", baseline), ("candidate", candidate)):
        for segment in (*run.earlier, {"spec": run.spec, "observed": run.observed}):
            if problem := _problem(**segment):
                return Check("feature", "error", f"the {side} did not do what was asked: {problem}")
    segments = [*(segment["observed"][0] for segment in candidate.earlier), candidate.observed[0]]
    return Check("feature", "pass", "; then ".join(map(describe, segments)))
