"""Carries the baseline's initial weights over to another run, whatever the two layouts are.

Each tensor has a folder of pieces. A piece's file is named after the box of elements that it lies in, so a rank
opens only those that overlap its own share, and replicas write each piece once.
"""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from orchestrator.record import files
from orchestrator.record.tensor_file import raw_bytes, read_tensors, write_tensors
from orchestrator.worker.adapters import ADAPTERS
from orchestrator.worker.adapters.adapter import Parameter, Stretch
from orchestrator.worker.adapters.float8_layers import high_precision
from orchestrator.worker.adapters.placements import local_indices, local_shard
from orchestrator.worker.model_view import ModelView
from orchestrator.worker.observer import Observer
from orchestrator.worker.probe.shards import mesh_axes

_PIECE = 2**22  # elements, unless one row has more


@dataclass(frozen=True)
class _Box:
    """A range of the flattened tensor, and a range of its second dimension."""

    start: int
    end: int
    left: int
    right: int

    def overlaps(self, other: "_Box") -> bool:
        return self.start < other.end and other.start < self.end and self.left < other.right and other.left < self.right


@dataclass(frozen=True)
class _Piece:
    values: torch.Tensor
    index: list[torch.Tensor]  # for each dimension; or one, into the flattened tensor

    def box(self, shape: list[int]) -> _Box:
        first, last = int(self.index[0].min()), int(self.index[0].max())
        if len(self.index) == 1:
            return _Box(first, last + 1, 0, math.prod(shape[1:2]))
        width = math.prod(shape[1:])
        return _Box(first * width, (last + 1) * width, int(self.index[1].min()), int(self.index[1].max()) + 1)

    def flat_index(self, shape: list[int]) -> torch.Tensor:
        """Where each of the values is in the flattened tensor."""
        flat = self.index[0]
        for size, along in zip(shape[1:], self.index[1:], strict=False):
            flat = flat[..., None] * size + along
        return flat


def _pieces(parameter: Parameter) -> Iterator[_Piece]:
    """This rank's own elements, as views of them."""
    weight = parameter.weight()
    if isinstance(weight, Stretch):
        for start in range(0, len(weight.values), _PIECE):
            values = weight.values[start : start + _PIECE]
            yield _Piece(values, [torch.arange(len(values), device="cpu") + weight.offset + start])
        return
    shape, local = tuple(weight.shape) or (1,), local_shard(weight)
    rows, *others = (local_indices(shape, dim, mesh_axes(weight)) for dim in range(len(shape)))
    if local.numel():
        local = high_precision(local).detach().view([len(along) for along in (rows, *others)])
        height = max(1, _PIECE // local[0].numel())
        for values, own_rows in zip(local.split(height), rows.split(height), strict=True):
            yield _Piece(values, [own_rows, *others])


def _stem(name: str) -> str:
    return files.digest(name)[:16]


def _save(name: str, parameter: Parameter, folder: Path) -> None:
    shape = list(parameter.shape)
    for piece in _pieces(parameter):
        box, tensors = piece.box(shape), {str(dim): along for dim, along in enumerate(piece.index)}
        region = hashlib.sha256(b"".join(map(raw_bytes, piece.index))).hexdigest()
        path = folder / _stem(name) / f"{box.start}-{box.end}-{box.left}-{box.right}-{region[:16]}.safetensors"
        if not path.exists():
            tensors["values"] = piece.values if piece.values.dtype == torch.float64 else piece.values.float()
            write_tensors(path, tensors, {"name": name, "shape": shape})


def _saved_pieces(name: str, shape: list[int], folder: Path) -> dict[Path, _Box]:
    if (folder / _stem(name)).is_dir():
        paths = (folder / _stem(name)).glob("[0-9]*.safetensors")
        return {path: _Box(*map(int, path.name.split("-")[:4])) for path in paths}
    # A launch of the first release has one file for each rank, of any extent.
    whole = _Box(0, math.prod(shape), 0, math.prod(shape[1:2]))
    return dict.fromkeys(folder.glob(f"{_stem(name)}-rank*.safetensors"), whole)


def _load(name: str, parameter: Parameter, folder: Path) -> None:
    """A tensor that the baseline lacks, or has in another shape, is left as it is, for the checks to name."""
    shape = list(parameter.shape)
    saved = _saved_pieces(name, shape, folder)
    for piece in _pieces(parameter):
        box, wanted = piece.box(shape), piece.flat_index(shape)
        window = torch.zeros(box.end - box.start, dtype=torch.float64, device="cpu")
        window[wanted - box.start] = piece.values.cpu().double()
        for path in (path for path, other in saved.items() if other.overlaps(box)):
            tensors, notes = read_tensors(path)
            if notes["shape"] == shape:
                values = tensors.pop("values")
                places = _Piece(values, [tensors[str(dim)] for dim in range(len(tensors))]).flat_index(shape)
                inside = (places >= box.start) & (places < box.end)
                window[places[inside] - box.start] = values[inside].double()
        piece.values.copy_(window[wanted - box.start])


class StartWeights(Observer):
    def __init__(self, folder: Path, *, saves: bool) -> None:
        self._folder, self._carry = folder, _save if saves else _load

    @torch.no_grad()
    def tensors_added(self, model: ModelView, names: list[str]) -> None:
        for name in names:
            if model.parameters[name].dtype.is_floating_point:
                self._carry(name, model.parameters[name], self._folder)
        for adapter in ADAPTERS if self._carry is _load else ():
            adapter.weights_written(model.root)
