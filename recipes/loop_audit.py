"""Asks torch's state dict functions the same question in different ways, and reports where they disagree."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from job import rank
from lm_model import load_model
from torch.distributed._state_dict_utils import _gather_state_dict
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

State = dict[str, Any]


def _difference(found: State, expected: State) -> str | None:
    if not expected:
        return "the state dict is empty"
    if odd := found.keys() ^ expected.keys():
        return f"only one of them has {min(odd)}"
    for name, tensor in expected.items():
        if found[name].shape != tensor.shape or not torch.equal(found[name].cpu(), tensor.cpu()):
            return f"they differ in {name}"
    return None


def _gathered(model: torch.nn.Module) -> State:
    state: State = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return {name: value.clone() for name, value in state.items()}


def _own_state_dict(model: torch.nn.Module) -> State:
    is_ddp = isinstance(model, torch.nn.parallel.DistributedDataParallel)
    return _gather_state_dict(
        {name.removeprefix("module." * is_ddp): value for name, value in model.state_dict().items()}
    )


class Audit:
    """Every rank must make the same calls."""

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._problems: dict[str, str | None] = {}

    def before_training(self) -> None:
        with torch.random.fork_rng(devices=[]):
            unsharded = load_model(self._loop.settings).state_dict()
        self._problems["the gathered state against an unsharded model's"] = _difference(
            _gathered(self._loop.model), unsharded
        )

    def after_training(self) -> None:
        model = self._loop.model
        whole = _gathered(model)
        self._problems["state_dict() against get_model_state_dict"] = _difference(_own_state_dict(model), whole)
        offloaded = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        elsewhere = f"rank {rank()} holds {len(offloaded)} tensors" if offloaded else None
        self._problems["a full, offloaded state dict"] = elsewhere if rank() else _difference(offloaded, whole)
        # With no backward pass after it, a forward pass leaves unsharded whatever does not reshard.
        with torch.no_grad():
            self._loop.forward(self._loop.micro_batches()[0], tokens=1)
        after = _difference(_own_state_dict(model), whole), _difference(_gathered(model), whole)
        self._problems["both state dicts after a forward pass"] = after[0] or after[1]

    def write(self, folder: Path) -> None:
        reports: list[Any] = [self._problems]
        if dist.is_initialized():
            reports *= dist.get_world_size()
            dist.all_gather_object(reports, self._problems)
        if rank() == 0:
            merged = {name: next(filter(None, (report[name] for report in reports)), None) for name in self._problems}
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "audit.json").write_text(json.dumps(merged))
