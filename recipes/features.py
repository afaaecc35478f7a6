"""Features that both recipes turn on in the same way."""

import dataclasses
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lm_model import DTYPES
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy


def layer_classes(model: Any) -> list[str]:
    return list(model._no_split_modules or ())


def modules_of(model: torch.nn.Module, classes: list[str]) -> dict[str, torch.nn.Module]:
    """By the name of any of their classes, since FSDP2 gives a module a subclass of its own."""
    return {
        name: module
        for name, module in model.named_modules()
        if any(kind.__name__ in classes for kind in type(module).__mro__)
    }


def convert_to_fp8(model: Any, settings: dict[str, Any]) -> None:
    """The output layer, and layers whose sizes fp8 kernels cannot take, stay as they are."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    layout, head = settings["side"]["parallelism"], model.get_output_embeddings()
    has_kernels = settings["device"] == "cuda" and torch.cuda.get_device_capability() >= (8, 9)
    config = dataclasses.replace(
        Float8LinearConfig.from_recipe_name(layout["fp8_scaling"]),
        emulate=not has_kernels,
        # The kernels need an inner dimension that 16 divides. In a weight's gradient, that is the number of tokens.
        pad_inner_dim=has_kernels,
        enable_fsdp_float8_all_gather=layout["fp8_all_gather"],
    )

    def convertible(module: torch.nn.Linear, name: str) -> bool:
        return module is not head and module.in_features % 16 == module.out_features % 16 == 0

    convert_to_float8_training(model, config=config, module_filter_fn=convertible)


def compile_layers(model: torch.nn.Module, classes: list[str], settings: dict[str, Any], step: int) -> None:
    """Call before every step. Layers are compiled one by one, so that all share one graph."""
    train = settings["side"]["train"]
    if train["compile"] and step == max(train["compile_from_step"], settings["first_step"]):
        for layer in modules_of(model, classes).values():
            layer.compile(backend=train["compile_backend"])


def precision_policy(settings: dict[str, Any]) -> MixedPrecision | MixedPrecisionPolicy:
    fsdp, precision = settings["side"]["fsdp"], settings["side"]["train"]["precision"]
    asked = fsdp["mixed_precision"]
    param, reduce = DTYPES[asked["param"] or precision], DTYPES[asked["reduce"] or asked["param"] or precision]
    if fsdp["version"] == 1:
        return MixedPrecision(param_dtype=param, reduce_dtype=reduce, buffer_dtype=DTYPES.get(asked["buffer"]))
    return MixedPrecisionPolicy(param_dtype=param, reduce_dtype=reduce)


def set_timeouts(settings: dict[str, Any]) -> None:
    """On every group, because those of a mesh do not take the first one's."""
    if seconds := settings["side"]["train"]["process_group_timeout"]:
        c10d: Any = dist.distributed_c10d
        set_timeout = getattr(dist, "set_timeout", None) or c10d._set_pg_timeout  # public since torch 2.14
        for group in c10d._world.pg_map:
            set_timeout(timedelta(seconds=seconds), group)
