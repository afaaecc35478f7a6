"""The whole tensors of a checkpoint of `torch.distributed.checkpoint`, however they were sharded.

Its index is a pickle, which says where each shard lies. A shard is a file of `torch.save` within a larger one.
"""

import io
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from orchestrator.engine.saved_files.torch_archive import read_torch_archive, unpickled

SHARDS = ".distcp"
INDEX = ".metadata"


def _numbers(size: Any) -> tuple[int, ...]:
    """Those of a stand-in for a `torch.Size`."""
    return tuple(size.arguments[0])


def read_distributed_checkpoint(index: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """Its floating-point tensors, of which one at a time is in memory. Raises ValueError if a shard is missing."""
    with index.open("rb") as file:
        metadata = unpickled(file).state
    shards = defaultdict(list)
    for shard, stored in metadata["storage_data"].items():
        shards[shard.state["fqn"]].append((shard.state.get("offset"), stored.state))
    for name, described in metadata["state_dict_metadata"].items():
        if described.origin != "TensorStorageMetadata":
            continue
        whole, filled = None, 0
        for corner, stored in shards[name]:
            with (index.parent / Path(stored["relative_path"]).name).open("rb") as file:
                file.seek(stored["offset"])
                content = io.BytesIO(file.read(stored["length"]))
            for _, part in read_torch_archive(content):
                whole = part.new_empty(_numbers(described.state["size"])) if whole is None else whole
                starts = _numbers(corner)
                whole[tuple(slice(at, at + length) for at, length in zip(starts, part.shape, strict=True))] = part
                filled += part.numel()
        if whole is not None and filled != whole.numel():
            raise ValueError(f"the shards of {name} do not make up the tensor")
        if whole is not None:
            yield name, whole
