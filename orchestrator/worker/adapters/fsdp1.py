"""FSDP1, which keeps the parameters of each unit inside one flat tensor."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel

from orchestrator.record.observed import FsdpFacts, ModelFacts
from orchestrator.worker.adapters.adapter import Adapter, Parameters, Stretch
from orchestrator.worker.adapters.plain import policy_dtypes
from orchestrator.worker.patches import find

if TYPE_CHECKING:
    from orchestrator.worker.model_view import ModelView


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


class Fsdp1(Adapter):
    clip_functions = (("torch.distributed.fsdp", "FullyShardedDataParallel.clip_grad_norm_"),)

    def wrapped_field(self, module: torch.nn.Module) -> str | None:
        return "_fsdp_wrapped_module" if isinstance(module, FullyShardedDataParallel) else None

    def units(self, root: torch.nn.Module) -> list[Any]:
        return [module for module in root.modules() if isinstance(module, FullyShardedDataParallel)]

    def parameters(self, root: torch.nn.Module) -> Parameters:
        found: Parameters = {}
        for unit in self.units(root):
            if not unit._has_params:
                continue
            find("torch.distributed.fsdp._flat_param", "_ShardParamInfo.intra_param_start_idx")
            flat = unit._flat_param
            found.setdefault(unit.module, {})["_flat_param"] = None
            for index, (field, module, _) in enumerate(flat._param_infos):
                found.setdefault(module, {})[field] = FlatPiece(flat, index)
            for tied in flat._shared_param_infos:
                found.setdefault(tied.module, {})[tied.param_name] = found[tied.prim_module][tied.prim_param_name]
        return found

    def describe(self, model: "ModelView", facts: ModelFacts) -> None:
        if not (units := self.units(model.root)):
            return
        unit, strategy = units[-1], units[-1].sharding_strategy.name
        if strategy == "NO_SHARD":
            facts.shard, facts.replicate = 1, unit.world_size
        else:
            facts.shard = unit.world_size
            facts.replicate = unit._inter_node_pg.size() if "HYBRID" in strategy else 1
        facts.fsdp_version = 1
        facts.fsdp = FsdpFacts(
            reshard_after_forward=strategy in ("FULL_SHARD", "HYBRID_SHARD"),
            use_orig_params=bool(unit._use_orig_params),
            offload=bool(unit.cpu_offload.offload_params),
            mixed_precision=policy_dtypes(unit.mixed_precision),
            wrapped=sorted(set(map(model.class_name, units[1:]))),
            units=len(units),
        )

    def reduces_gradients(self, root: torch.nn.Module) -> bool:
        return isinstance(root, FullyShardedDataParallel) and bool(root._sync_gradients)
