"""Adds sketches of a script's saved files to its record, so that judging it needs none of them."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open

from orchestrator.engine.saved_files.distributed_checkpoint import INDEX, SHARDS, read_distributed_checkpoint
from orchestrator.engine.saved_files.listing import saved_files
from orchestrator.engine.saved_files.torch_archive import is_torch_archive, read_torch_archive
from orchestrator.record import files
from orchestrator.record.holdings import HeldTensor, Holding, write_holdings
from orchestrator.worker.probe.shards import summarise

Reader = Callable[[Path], Iterator[tuple[str, torch.Tensor]]]

_OTHER_FORMATS = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle", ".distcp", ".onnx", ".h5", ".gguf", ".msgpack")
_LARGEST_JSON = 2**20


def _read_safetensors(path: Path) -> Iterator[tuple[str, torch.Tensor]]:
    with safe_open(path, framework="pt") as file:
        for name in file.keys():  # noqa: SIM118
            yield name, file.get_tensor(name)


def _read_arrays(path: Path) -> Iterator[tuple[str, torch.Tensor]]:
    with path.open("rb") as file:
        content = np.load(file, allow_pickle=False)
        for name, array in [("array", content)] if isinstance(content, np.ndarray) else content.items():
            if array.dtype.kind == "f":
                yield name, torch.from_numpy(array)


def _reader(path: Path) -> Reader | None:
    if path.name == INDEX:
        return read_distributed_checkpoint
    if path.suffix != SHARDS and is_torch_archive(path):  # its last shard would pass for the whole file
        return read_torch_archive
    return {".safetensors": _read_safetensors, ".npy": _read_arrays, ".npz": _read_arrays}.get(path.suffix)


def _numbers(value: Any, name: str = "") -> Iterator[tuple[str, float]]:
    """The floats in a JSON document. Its integers are mostly settings and counts."""
    if isinstance(value, float) and math.isfinite(value):
        yield name, value
    elif isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _numbers(part, f"{name}.{key}".lstrip("."))


def _json_numbers(path: Path) -> dict[str, float]:
    try:
        return dict(_numbers(json.loads(path.read_bytes()))) if path.stat().st_size <= _LARGEST_JSON else {}
    except (ValueError, RecursionError):
        return {}


def _sketched(path: Path, name: str, read: Reader) -> Holding:
    holding = Holding(name=name)
    for key, tensor in read(path):
        if tensor.is_floating_point() and tensor.numel():
            holding.tensors[key] = HeldTensor(shape=list(tensor.shape), dtype=str(tensor.dtype).removeprefix("torch."))
            finite = tensor.float().nan_to_num(math.nan, posinf=0.0, neginf=0.0)  # as in a mask, or a best loss
            holding.sketches[key] = summarise(finite, hashed=False).summary.sketch
    return holding


def _holding(path: Path, name: str) -> Holding:
    if path.suffix == ".json":
        return Holding(name=name, numbers=_json_numbers(path))
    with contextlib.suppress(Exception):  # a file may be half written, and each reader has errors of its own for that
        if read := _reader(path):
            return _sketched(path, name, read)
        if path.suffix not in _OTHER_FORMATS:
            return Holding(name=name)
    parts = sorted(path.parent.glob(f"*{SHARDS}")) if path.name == INDEX else []
    digest = files.digest(list(map(files.file_digest, parts))) if parts else files.file_digest(path)
    return Holding(name=name, unreadable=True, digest=digest)


def sketch_saved_files(folder: Path) -> None:
    saved: dict[str, Path] = {}
    for name, path in saved_files(folder).items():
        if path.suffix == SHARDS and path.with_name(INDEX).is_file():  # a checkpoint goes by its folder's name
            name, path = f"{name.rpartition('/')[0] or '.'}/", path.with_name(INDEX)
        saved.setdefault(name, path)
    holdings = [_holding(path, name) for name, path in saved.items()]
    write_holdings(
        folder / files.SAVED_FILES, [one for one in holdings if one.tensors or one.numbers or one.unreadable]
    )
