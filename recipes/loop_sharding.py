"""Spreads a model over accelerate's mesh with torch's own primitives: tp, then checkpointing, then data parallelism."""

import fnmatch
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from features import layer_classes, modules_of, precision_policy
from lm_model import local
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffload,
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    OffloadPolicy,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


def _tp_styles(model: Any, covered: list[str] | None) -> list[tuple[torch.nn.Module, str | None]]:
    """Each module that tp may split, with its style in the model's own plan."""
    return [
        (module, next((style for pattern, style in model.tp_plan.items() if fnmatch.fnmatchcase(name, pattern)), None))
        for name, module in model.named_modules()
        if covered is None or any(fnmatch.fnmatchcase(f".{name}.", f"*.{part}.*") for part in covered)
    ]


def per_head_modules(model: Any, layout: dict[str, Any]) -> list[torch.nn.Module]:
    """The replicated modules that see only some heads under tp, and whose gradients must be summed."""
    styles = _tp_styles(model, layout["tp_layers"]) if layout["tp"] > 1 else []
    return [module for module, style in styles if style == "replicated_with_grad_allreduce"]


def _apply_tp(model: Any, mesh: DeviceMesh, covered: list[str] | None) -> None:
    """Follows the model's own plan for its linear layers."""
    attention = hasattr(model.config, "num_attention_heads")
    for module, style in _tp_styles(model, covered):
        if style == "colwise":
            # Attention needs plain tensors. A DTensor remembers its size, which uneven shards need.
            parallelize_module(module, mesh, ColwiseParallel(use_local_output=attention))
        elif style == "rowwise":
            parallelize_module(module, mesh, RowwiseParallel())


def _sum_gradients(modules: list[torch.nn.Module], mesh: DeviceMesh, active: Callable[[], bool]) -> None:
    def reduce(parameter: torch.Tensor) -> None:
        if active() and parameter.grad is not None:
            dist.all_reduce(local(parameter.grad), group=mesh.get_group())

    for module in modules:
        for parameter in module.parameters():
            parameter.register_post_accumulate_grad_hook(reduce)


def _drop_attention_masks(model: torch.nn.Module) -> None:
    """Ring attention is causal and takes no mask."""

    def drop(module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {"attention_mask": None, "is_causal": True}

    for name, module in model.named_modules():
        if name.endswith("self_attn"):
            module.register_forward_pre_hook(drop, with_kwargs=True)


def _units(model: torch.nn.Module, fsdp: dict[str, Any]) -> list[str]:
    """The modules that FSDP wraps, innermost first. Tied weights stay together, with the root."""
    if fsdp["wrap"] == "class":
        return list(reversed(modules_of(model, fsdp["wrap_classes"] or layer_classes(model))))
    units: list[str] = []
    if fsdp["wrap"] == "none":
        return units
    uses = [id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False)]
    taken = {identity for identity in uses if uses.count(identity) > 1}
    for name, module in reversed(list(model.named_modules())[1:]):
        own = [parameter for parameter in module.parameters() if id(parameter) not in taken]
        if sum(map(torch.numel, own)) >= fsdp["wrap_min_params"] and not isinstance(module, torch.nn.ModuleList):
            units.append(name)
            taken.update(map(id, own))
    return units


def _fsdp1(
    model: torch.nn.Module, units: list[Any], mesh: DeviceMesh, settings: dict[str, Any], device: torch.device
) -> torch.nn.Module:
    fsdp: Any = settings["side"]["fsdp"]
    policy: Any = precision_policy(settings)
    hybrid = mesh.ndim > 1
    return FullyShardedDataParallel(
        model,
        device_mesh=mesh if hybrid else None,
        sharding_strategy=ShardingStrategy[settings["fsdp1_strategy"]],
        auto_wrap_policy=CustomPolicy(lambda module: module in units),
        mixed_precision=policy,
        cpu_offload=CPUOffload(fsdp["offload"]),
        use_orig_params=fsdp["use_orig_params"] is not False,
        device_id=device,
    )


def _data_parallel(
    model: Any, units: list[Any], mesh: Any, settings: dict[str, Any], device: torch.device
) -> torch.nn.Module:
    fsdp, layout = settings["side"]["fsdp"], settings["side"]["parallelism"]
    if fsdp["version"] == 1:
        return _fsdp1(model, units, mesh, settings, device)
    if fsdp["version"] == 2:
        axes = ("dp_replicate", "dp_shard_cp") if layout["dp_replicate"] > 1 else "dp_shard_cp"
        policy: Any = precision_policy(settings)
        shard = functools.partial(
            fully_shard,
            mesh=mesh[axes] if mesh else None,
            mp_policy=policy,
            offload_policy=CPUOffloadPolicy() if fsdp["offload"] else OffloadPolicy(),
            reshard_after_forward=settings["reshard_after_forward"],
        )
        for module in (*units, model):
            shard(module)
        return model
    model.to(device)
    if layout["dp_replicate"] == 1:
        return model
    if layout["tp"] == 1:
        return DistributedDataParallel(model, process_group=mesh["dp_replicate"].get_group() if mesh else None)
    from torch.distributed._composable.replicate_with_fsdp import replicate  # which an older torch lacks

    return replicate(model, mesh=mesh["dp_replicate"])


def distribute(
    model: Any, mesh: Any, settings: dict[str, Any], device: torch.device, syncing: Callable[[], bool]
) -> Any:
    """`syncing` tells whether the backward pass under way is the last of its step."""
    layout, train = settings["side"]["parallelism"], settings["side"]["train"]
    summed = per_head_modules(model, layout)
    if layout["tp"] > 1:
        _apply_tp(model, mesh["tp"], layout["tp_layers"])
    if layout["cp"] > 1:
        _drop_attention_masks(model)
    units = {name: model.get_submodule(name) for name in _units(model, settings["side"]["fsdp"])}
    if train["activation_checkpointing"]:
        for name, module in reversed(modules_of(model, train["checkpoint_classes"] or layer_classes(model)).items()):
            model.set_submodule(name, checkpoint_wrapper(module))
            if name in units:  # FSDP goes outside, so that recomputing does not gather again
                units[name] = model.get_submodule(name)
    wrapped = _data_parallel(model, list(units.values()), mesh, settings, device)
    if summed:
        _sum_gradients(summed, mesh["tp"], syncing)
    return wrapped
