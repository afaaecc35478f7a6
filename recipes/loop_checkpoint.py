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


def save(folder: Path, loop: Any) -> None:
    refuse_to_save_over(folder)
    full = _is_full(loop.settings)
    options = StateDictOptions(full_state_dict=full, cpu_offload=full)
    weights, optimizer = get_state_dict(loop.model, loop.optimizers[0], options=options)
    if rank() == 0 or not full:
        state = {"model": weights, "optimizer": optimizer.get("state", {})}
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
    weights, optimizer = get_state_dict(loop.model, loop.optimizers[0], options=options)
    state: dict[str, Any] = {"model": weights, "optimizer": optimizer["state"]}
    dcp.load(state, checkpoint_id=folder, **_alone(full))
    optimizer["state"] = state["optimizer"]
    set_state_dict(
        loop.model, loop.optimizers[0], model_state_dict=state["model"], optim_state_dict=optimizer, options=options
    )

    progress = json.loads((folder / "progress.json").read_text())
    loop.position = progress["position"]
    loop.schedulers[0].load_state_dict(progress["scheduler"])
    for group, rate in zip(loop.optimizers[0].param_groups, loop.schedulers[0].get_last_lr(), strict=True):
        group["lr"] = rate
    if (own := folder / f"generators-{rank()}.pt").exists():  # a larger world has ranks that saved none
        generators = torch.load(own, weights_only=True)
        torch.set_rng_state(generators["cpu"])
        if "cuda" in generators and loop.device.type == "cuda":
            torch.cuda.set_rng_state(generators["cuda"])
