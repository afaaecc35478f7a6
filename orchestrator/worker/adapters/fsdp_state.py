"""Reads the options that FSDP and DDP are really running with from their live state."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from orchestrator.worker.model_view import class_name, dtype_name
from orchestrator.worker.patches import find


def _groups(module: Any) -> list[Any]:
    find("torch.distributed.fsdp", "FSDPModule._get_fsdp_state")
    state = module._get_fsdp_state()
    return list(getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]))


def _dtypes(policy: Any) -> dict[str, str | None]:
    found = {kind: getattr(policy, f"{kind}_dtype", None) for kind in ("param", "reduce", "buffer")}
    return {kind: dtype_name(dtype) if dtype else None for kind, dtype in found.items()}


def _first(units: list[Any]) -> dict[str, Any]:
    unit, strategy = units[-1], units[-1].sharding_strategy.name
    replicas = unit._inter_node_pg.size() if "HYBRID" in strategy else 1
    return {
        "fsdp_version": 1,
        "shard": 1 if strategy == "NO_SHARD" else unit.world_size,
        "replicate": unit.world_size if strategy == "NO_SHARD" else replicas,
        "fsdp": {
            "reshard_after_forward": strategy in ("FULL_SHARD", "HYBRID_SHARD"),
            "use_orig_params": unit._use_orig_params,
            "offload": unit.cpu_offload.offload_params,
            "mixed_precision": _dtypes(unit.mixed_precision),
        },
    }


def _second(units: list[Any]) -> dict[str, Any]:
    groups = [group for unit in units for group in _groups(unit)]
    return {
        "fsdp_version": 2,
        "fsdp": {
            "reshard_after_forward": any(group.post_forward_mesh_info is not None for group in groups),
            "use_orig_params": True,
            "offload": all(isinstance(group.offload_policy, CPUOffloadPolicy) for group in groups),
            "mixed_precision": _dtypes(groups[-1].mp_policy),
        },
    }


def describe_fsdp(root: torch.nn.Module) -> dict[str, Any]:
    units = [module for module in root.modules() if isinstance(module, FullyShardedDataParallel | FSDPModule)]
    if not units:
        return {"fsdp_version": None, "fsdp": None}
    found = _first(units) if isinstance(units[0], FullyShardedDataParallel) else _second(units)
    found["fsdp"]["wrapped"] = sorted({class_name(unit) for unit in units[1:]})
    found["fsdp"]["units"] = len(units)
    return found


def reduces_gradients(root: torch.nn.Module) -> bool:
    """Whether the next backward pass will reduce its gradients across ranks."""
    if isinstance(root, DistributedDataParallel):
        return bool(root.require_backward_grad_sync)
    if isinstance(root, FullyShardedDataParallel):
        return bool(root._sync_gradients)
    groups = (group for module in root.modules() if isinstance(module, FSDPModule) for group in _groups(module))
    return any(group.reduce_grads and group.all_reduce_grads for group in groups)


def group_timeouts(device: torch.device) -> list[float]:
    """In seconds, over every process group."""
    groups = find("torch.distributed.distributed_c10d", "_world.pg_map") if dist.is_initialized() else ()
    options = (
        getattr(group._get_backend(device), "options", None)
        for group in groups
        if device.type in {own.type for own in group._device_types}
    )
    return sorted({found._timeout.total_seconds() for found in options if found})
