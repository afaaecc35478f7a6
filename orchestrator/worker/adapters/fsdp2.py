"""FSDP2. Its parameters are DTensors, so only its options need reading, from its live state."""

from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule

from orchestrator.record.observed import FsdpFacts, ModelFacts
from orchestrator.worker.adapters.adapter import Adapter
from orchestrator.worker.adapters.plain import policy_dtypes
from orchestrator.worker.patches import find

if TYPE_CHECKING:
    from orchestrator.worker.model_view import ModelView


class Fsdp2(Adapter):
    def units(self, root: torch.nn.Module) -> list[Any]:
        return [module for module in root.modules() if isinstance(module, FSDPModule)]

    def _groups(self, root: torch.nn.Module) -> list[Any]:
        groups: list[Any] = []
        for unit in self.units(root):
            find("torch.distributed.fsdp", "FSDPModule._get_fsdp_state")
            state = unit._get_fsdp_state()
            groups += getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
        return groups

    def describe(self, model: "ModelView", facts: ModelFacts) -> None:
        if not (groups := self._groups(model.root)):
            return
        units = self.units(model.root)
        facts.fsdp_version = 2
        facts.fsdp = FsdpFacts(
            reshard_after_forward=any(group.post_forward_mesh_info is not None for group in groups),
            use_orig_params=True,
            offload=all(isinstance(group.offload_policy, CPUOffloadPolicy) for group in groups),
            mixed_precision=policy_dtypes(groups[-1].mp_policy),
            wrapped=sorted(set(map(model.class_name, units[1:]))),
            units=len(units),
        )

    def reduces_gradients(self, root: torch.nn.Module) -> bool:
        return any(group.reduce_grads and group.all_reduce_grads for group in self._groups(root))
