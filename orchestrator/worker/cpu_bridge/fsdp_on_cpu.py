"""Lets FSDP1 and offloading run with no accelerator."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch

from orchestrator.worker.cpu_bridge import stand_ins
from orchestrator.worker.patches import around


def _without_device_index(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """FSDP1 refuses the `cpu:0` that accelerate gives it."""
    original(*args, **kwargs | {"device_id": torch.device("cpu")})


def _forget_offloaded_gradient(original: Callable[..., None], handle: Any) -> None:
    """FSDP1 knows an offloaded gradient by its device and drops it. Here it would add the next one to it."""
    gradient = handle.flat_param.grad
    if handle._offload_params and gradient is not None and gradient.shape == handle.flat_param._local_shard.shape:
        handle.flat_param.grad = None
    original(handle)


def _copy_gathered_state(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    original(**inspect.signature(original).bind(*args, **kwargs).arguments | {"cpu_offload": False})


def _unpinned(original: Callable[..., Any], tensor: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    stand_ins.note("pinned memory")
    return tensor


def install() -> None:
    around("torch.distributed.fsdp", "FullyShardedDataParallel.__init__", _without_device_index)
    around(
        "torch.distributed.fsdp._flat_param",
        "FlatParamHandle.prepare_gradient_for_backward",
        _forget_offloaded_gradient,
    )
    # FSDP1 counts on a move to the CPU to make a copy, and then frees or reuses the original.
    around("torch.distributed.fsdp._optim_utils", "_unflatten_orig_param_states", _copy_gathered_state)
    around("torch.distributed.fsdp._flat_param", "FlatParamHandle.to_cpu", lambda *_: contextlib.nullcontext())
    if not hasattr(torch.cpu.Stream, "synchronize"):
        torch.cpu.Stream.synchronize = lambda self: None  # type: ignore[attr-defined]
    # Memory can be pinned only for an accelerator.
    around(
        "torch.distributed.fsdp",
        "CPUOffloadPolicy.__init__",
        lambda original, self, *_, **__: original(self, pin_memory=False),
    )
    around("torch", "Tensor.pin_memory", _unpinned)
