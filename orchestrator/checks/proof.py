"""Proof that the feature was on: what each rank was seen to do, against what was asked of it."""

from collections.abc import Iterator
from typing import Any

from orchestrator.checks.verdict import Check
from orchestrator.record.run import Run


def _claims(spec: dict[str, Any], seen: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """A setting, the value that was asked for, and the value that was seen."""
    side = spec["side"]
    layout, train = side["parallelism"], side["train"]
    yield "train.steps", train["steps"], seen["steps"]
    yield "the world size", spec["world_size"], seen["world_size"]
    yield "device", spec["device"], seen["device"]
    yield "parallelism.cp", [layout["cp"]], seen["cp"] or [1]
    if layout["cp"] > 1:
        yield "parallelism.cp_comm", [layout["cp_comm"]], seen["cp_comm"]
    yield "parallelism.dp_shard x cp", layout["dp_shard"] * layout["cp"], seen["shard"]
    yield "parallelism.dp_replicate", layout["dp_replicate"], seen["replicate"]
    yield "parallelism.tp", layout["tp"], seen["tp"]
    yield "parallelism.ep", layout["ep"], seen["ep"]
    if side["fsdp"]["version"]:
        yield "fsdp.version", side["fsdp"]["version"], seen["fsdp_version"]
    yield "train.grad_accum", [train["grad_accum"]], seen["grad_accum"]
    yield "the micro-batch", [spec["micro_batch"]], seen["micro_batch"]
    # A model may keep a few layers, such as its router, in fp32.
    lower = [dtype for dtype in seen["compute_dtypes"] if dtype != "fp32"]
    yield "train.precision", [train["precision"]], lower or seen["compute_dtypes"]
    yield "model.dtype", side["model"]["dtype"], min(seen["parameter_dtypes"])
    yield "model.attention", side["model"]["attention"], seen["attention"]
    yield "train.activation_checkpointing", train["activation_checkpointing"], seen["recomputed_modules"] > 0
    if train["clip_norm"]:
        yield "train.clip_norm", True, seen["clipped_steps"] == seen["steps"]
    if "optim" not in train["args"]:
        yield "train.optimizer", [train["optimizer"]], seen["optimizers"]


def _show(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return (" and ".join(map(str, value)) if isinstance(value, list) else str(value or "")) or "none"


def _problem(run: Run) -> str | None:
    spec = run.spec
    for rank, seen in enumerate(run.observed):
        if not seen["steps"]:
            return f"rank {rank} took no optimizer step"
        for setting, asked, found in _claims(spec, seen):
            if asked != found:
                hint = " (cpu_bridge is off)" if spec["device"] == "cpu" and not seen["cpu_bridge"] else ""
                return f"{setting} was to be {_show(asked)}, but on rank {rank} it was {_show(found)}{hint}"
    return None


def describe(seen: dict[str, Any]) -> str:
    parts = [f"{seen['world_size']} {seen['backend']} ranks" if seen["world_size"] > 1 else "1 rank"]
    parts += [f"{axis}={seen[axis]}" for axis in ("replicate", "shard", "tp", "ep") if seen[axis] > 1]
    if seen["fsdp_version"]:
        parts.append(f"FSDP{seen['fsdp_version']}")
    if seen["ring_attention_calls"]:
        parts.append(f"{seen['ring_attention_calls']} ring attention calls ({_show(seen['cp_comm'])})")
    if seen["grad_accum"] != [1]:
        parts.append(f"{_show(seen['grad_accum'])} micro-batches a step")
    if seen["recomputed_modules"]:
        parts.append(f"{seen['recomputed_modules']} recomputed modules")
    return ", ".join([*parts, f"{_show(seen['compute_dtypes'])} on {seen['device']}"])


def check_feature(baseline: Run, candidate: Run) -> Check:
    for side, run in (("baseline", baseline), ("candidate", candidate)):
        if problem := _problem(run):
            return Check("feature", "error", f"the {side} did not do what was asked: {problem}")
    return Check("feature", "pass", describe(candidate.observed[0]))
