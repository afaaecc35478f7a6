"""Carries the baseline's initial weights over to another run, whatever the two layouts are."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

from orchestrator.record import files
from orchestrator.record.tensor_file import read_tensors, write_tensors
from orchestrator.worker.adapters.float8_layers import high_precision
from orchestrator.worker.adapters.fsdp1 import Stretch
from orchestrator.worker.adapters.placements import local_indices
from orchestrator.worker.model_view import ModelView
from orchestrator.worker.probe.shards import mesh_axes

Index = list[torch.Tensor]  # for each dimension; or one, into the flattened tensor


def _share(model: ModelView, name: str) -> tuple[torch.Tensor, Index]:
    """This rank's own elements, and where they are in the whole."""
    weight = model.parameters[name].weight()
    if isinstance(weight, Stretch):
        return weight.values, [torch.arange(len(weight.values)) + weight.offset]
    shape, local = tuple(weight.shape) or (1,), weight.to_local() if isinstance(weight, DTensor) else weight
    index = [local_indices(shape, dim, mesh_axes(weight)) for dim in range(len(shape))]
    return high_precision(local).detach().view([len(along) for along in index]), index


def _place(whole: torch.Tensor, index: Index) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
    return whole.view(-1) if len(index) == 1 else whole, torch.meshgrid(index, indexing="ij")


def _stem(name: str) -> str:
    return files.digest(name)[:16]


@torch.no_grad()
def save_weights(model: ModelView, names: Iterable[str], folder: Path, rank: int) -> None:
    for name in names:
        values, index = _share(model, name)
        if values.is_floating_point() and values.numel():
            tensors = {str(dim): along for dim, along in enumerate(index)}
            tensors["values"] = values if values.dtype == torch.float64 else values.float()
            notes = {"name": name, "shape": list(model.parameters[name].shape)}
            write_tensors(folder / f"{_stem(name)}-rank{rank}.safetensors", tensors, notes)


@torch.no_grad()
def load_weights(model: ModelView, names: Iterable[str], folder: Path) -> None:
    """A tensor that the baseline lacks is left as it is, for the checks to name."""
    for name in names:
        shape, whole = list(model.parameters[name].shape), None
        for path in sorted(folder.glob(f"{_stem(name)}-rank*.safetensors")):
            tensors, notes = read_tensors(path)
            if notes["shape"] == shape:
                values = tensors.pop("values")
                whole = values.new_zeros(shape) if whole is None else whole
                target, where = _place(whole, [tensors[str(dim)] for dim in range(len(tensors))])
                target[where] = values
        if whole is not None:
            local, index = _share(model, name)
            source, where = _place(whole, index)
            local.copy_(source[where])
