"""Plugs the CPU attention kernel into torch's ring attention. The ring, load balancing and merge stay torch's."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Shard

from orchestrator.worker.cpu_bridge import stand_ins
from orchestrator.worker.patches import around, exists, find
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


class _NarrowValues:
    """Pads values that are narrower than the queries, as in latent attention. Only CUDA's kernels take those."""

    def __init__(self) -> None:
        self._width: int | None = None  # of the values in the call that is under way, if they were padded

    def pad(self, original: Callable[..., Any], style: Any, module: Any, args: Any, kwargs: Any, mesh: Any) -> Any:
        named = dict(zip(("query", "key", "value"), args, strict=False)) | kwargs
        query, value = named.get("query"), named.get("value")
        self._width = None
        if isinstance(query, torch.Tensor) and isinstance(value, torch.Tensor) and value.shape[-1] < query.shape[-1]:
            self._width = value.shape[-1]
            padded = torch.nn.functional.pad(value, (0, query.shape[-1] - self._width))
            if "value" in kwargs:
                kwargs = kwargs | {"value": padded}
            else:
                args = (*args[:2], padded, *args[3:])
        return original(style, module, args, kwargs, mesh)

    def trim(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        return output[..., : self._width] if self._width else output


def install() -> None:
    if not exists(MODULE):
        return
    handlers = find(MODULE, "custom_ops")
    handlers[torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default] = _forward
    handlers[torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default] = _backward
    if hasattr(getattr(find(MODULE), "_ContextParallel", None), "sdpa_input_fn"):
        values = _NarrowValues()
        around(MODULE, "_ContextParallel.sdpa_input_fn", values.pad)
        around(MODULE, "_ContextParallel.sdpa_output_fn", values.trim)
