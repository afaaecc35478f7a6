"""Finds the original parameters inside FSDP1's flat ones."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel

from orchestrator.worker.patches import find


@dataclass(frozen=True)
class Stretch:
    """The elements of a whole, flattened tensor that start at `offset`."""

    values: torch.Tensor
    offset: int
    whole: int


@dataclass(frozen=True, eq=False)
class FlatPiece:
    """One original parameter's part of this rank's flat shard."""

    flat: Any
    index: int

    @property
    def shape(self) -> torch.Size:
        return self.flat._shapes[self.index]

    @property
    def dtype(self) -> torch.dtype:
        return self.flat.dtype

    @property
    def holder(self) -> torch.Tensor:
        """What the optimizer was given: the original parameter with `use_orig_params`, else the flat one."""
        return self.flat._params[self.index] if self.flat._params else self.flat

    def _stretch(self, values: torch.Tensor) -> Stretch:
        return Stretch(values, self.flat._shard_param_infos[self.index].intra_param_start_idx or 0, self.shape.numel())

    def _cut(self, shard: torch.Tensor) -> Stretch:
        place = self.flat._shard_param_infos[self.index]
        return self._stretch(shard.detach().narrow(0, place.offset_in_shard or 0, place.numel_in_shard or 0))

    def weight(self) -> Stretch:
        return self._cut(getattr(self.flat, "_local_shard", self.flat))

    def gradient(self) -> Stretch | None:
        return None if self.flat.grad is None or not self.holder.requires_grad else self._cut(self.flat.grad)

    def state(self, value: torch.Tensor) -> Stretch | torch.Tensor:
        """One entry of the optimizer's state for `holder`."""
        if not value.ndim:
            return value
        return self._cut(value) if self.holder is self.flat else self._stretch(value)


def flat_pieces(root: torch.nn.Module) -> dict[torch.nn.Module, dict[str, FlatPiece]]:
    """For each module that lost parameters to a flat one, those parameters by field."""
    found: dict[torch.nn.Module, dict[str, FlatPiece]] = {}
    for unit in root.modules():
        if isinstance(unit, FullyShardedDataParallel) and unit._has_params:
            find("torch.distributed.fsdp._flat_param", "_ShardParamInfo.intra_param_start_idx")
            flat: Any = unit._flat_param
            for index, (field, module, _) in enumerate(flat._param_infos):
                found.setdefault(module, {})[field] = FlatPiece(flat, index)
            for tied in flat._shared_param_infos:
                found.setdefault(tied.module, {})[tied.param_name] = found[tied.prim_module][tied.prim_param_name]
    return found
