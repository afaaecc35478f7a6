"""Plugs the CPU attention kernel into torch's ring attention. The ring, load balancing and merge stay torch's."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Shard

from orchestrator.worker.cpu_bridge import stand_ins
from orchestrator.worker.patches import exists, find
from orchestrator.worker.patches.ring_attention import MODULE

_SEQUENCE = 2


def _ring(template: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], **extra: Any) -> tuple[DTensor, ...]:
    named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    if named.get("attn_mask") is not None:
        raise NotImplementedError("Ring attention cannot take an attention mask.")
    stand_ins.note("the CUDA kernel of ring attention")
    mesh = named["query"].device_mesh
    local = {name: value._local_tensor if isinstance(value, DTensor) else value for name, value in named.items()}
    results = find(MODULE, template)(mesh.get_group(), _SEQUENCE, op, **local, **extra)
    return tuple(DTensor.from_local(result, mesh, [Shard(_SEQUENCE)], run_check=False) for result in results)


def _forward(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[DTensor, ...]:
    return _ring("_templated_ring_attention", op, args, kwargs)


def _backward(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[DTensor, ...]:
    return _ring("_templated_ring_attention_backward", op, args, kwargs, grad_out_name="grad_out")


def install() -> None:
    if not exists(MODULE):
        return
    handlers = find(MODULE, "custom_ops")
    handlers[torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default] = _forward
    handlers[torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default] = _backward
