"""Saves and loads the loop's state with `torch.distributed.checkpoint`, under any layout."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from job import rank
from seal import refuse_to_save_over, seal, verify
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict


def _is_full(settings: dict[str, Any]) -> bool:
    return bool(settings["side"]["fsdp"]["state_dict_type"] == "full")


def _alone(full: bool) -> dict[str, Any]:
    """The argument by which a rank saves or loads a full state by itself. torch 2.6 lacks it."""
    return {"no_dist": True} if full else {}


def _generators(device: torch.device) -> dict[str, torch.Tensor]:
    return {"cpu": torch.get_rng_state()} | ({"cuda": torch.cuda.get_rng_state()} if device.type == "cuda" else {})


def _parts(loop: Any) -> list[tuple[torch.nn.Module, torch.optim.Optimizer]]:
    """The model with its optimizer, or each of this rank's stages with its own."""
    models = loop.model if loop.settings["side"]["parallelism"]["pp"] > 1 else [loop.model]
    return list(zip(models, loop.optimizers, strict=True))


def _joined(states: list[tuple[Any, Any]]) -> dict[str, dict[str, Any]]:
    """Stages keep the whole model's names, so a checkpoint does not depend on their number."""
    return {
        "model": {name: value for weights, _ in states for name, value in weights.items()},
        "optimizer": {name: value for _, optimizer in states for name, value in optimizer.get("state", {}).items()},
    }


def save(folder: Path, loop: Any) -> None:
    refuse_to_save_over(folder)
    full = _is_full(loop.settings)
    options = StateDictOptions(full_state_dict=full, cpu_offload=full)
    state = _joined([get_state_dict(*part, options=options) for part in _parts(loop)])
    if rank() == 0 or not full:
        dcp.save(state, checkpoint_id=folder, **_alone(full))
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(_generators(loop.device), folder / f"generators-{rank()}.pt")
    if rank() == 0:
        progress = {"scheduler": loop.schedulers[0].state_dict(), "position": loop.position}
        (folder / "progress.json").write_text(json.dumps(progress))
    seal(folder, loop.settings)


def load(folder: Path, loop: Any) -> None:
    verify(folder, loop.settings)
    full = _is_full(loop.settings)
    options = StateDictOptions(full_state_dict=full)
    states: list[tuple[Any, Any]] = [get_state_dict(*part, options=options) for part in _parts(loop)]
    state = _joined(states)
    dcp.load(state, checkpoint_id=folder, **_alone(full))
    for part, (weights, optimizer) in zip(_parts(loop), states, strict=True):
        loaded = {name: state["model"][name] for name in weights}
        optimizer["state"] = {name: state["optimizer"][name] for name in optimizer["state"]}
        set_state_dict(*part, model_state_dict=loaded, optim_state_dict=optimizer, options=options)

    progress = json.loads((folder / "progress.json").read_text())
    loop.position = progress["position"]
    for scheduler in loop.schedulers:
        scheduler.load_state_dict(dict(progress["scheduler"]))
        for group, rate in zip(scheduler.optimizer.param_groups, scheduler.get_last_lr(), strict=True):
            group["lr"] = rate
    if (own := folder / f"generators-{rank()}.pt").exists():  # a larger world has ranks that saved none
        generators = torch.load(own, weights_only=True)
        torch.set_rng_state(generators["cpu"])
        if "cuda" in generators and loop.device.type == "cuda":
            torch.cuda.set_rng_state(generators["cuda"])
