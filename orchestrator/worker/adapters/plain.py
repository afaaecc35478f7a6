"""Ordinary parameters, and the wrappers of torch that leave them as they are."""

from dataclasses import dataclass
from typing import Any

import torch

from orchestrator.worker.adapters.adapter import Adapter

_DTYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16", torch.float64: "fp64"}


def dtype_name(dtype: torch.dtype) -> str:
    return _DTYPES.get(dtype, str(dtype).removeprefix("torch."))


def policy_dtypes(policy: Any) -> dict[str, str | None]:
    """The types in a mixed precision policy of either FSDP."""
    found = {kind: getattr(policy, f"{kind}_dtype", None) for kind in ("param", "reduce", "buffer")}
    return {kind: dtype_name(dtype) if dtype else None for kind, dtype in found.items()}


@dataclass(frozen=True, eq=False)
class Plain:
    """A parameter that is a tensor of its own, whole or as a DTensor."""

    holder: torch.Tensor

    @property
    def shape(self) -> torch.Size:
        return self.holder.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.holder.dtype

    def weight(self) -> torch.Tensor:
        return self.holder

    def gradient(self) -> torch.Tensor | None:
        return self.holder.grad

    def state(self, value: torch.Tensor) -> torch.Tensor:
        return value


class Wrappers(Adapter):
    """Those of `torch.compile` and of activation checkpointing."""

    def wrapped_field(self, module: torch.nn.Module) -> str | None:
        return next((field for field in ("_orig_mod", "_checkpoint_wrapped_module") if field in module._modules), None)
