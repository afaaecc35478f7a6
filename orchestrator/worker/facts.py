"""What a rank was seen to do. Nothing here reads what it was asked to do."""

import platform
import resource
import statistics
import sys
import time
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from orchestrator.worker.model_view import ModelView

_LIBRARIES = ("torch", "transformers", "accelerate", "torchao")
_DTYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16", torch.float64: "fp64"}


def dtype_name(dtype: torch.dtype) -> str:
    return _DTYPES.get(dtype, str(dtype).removeprefix("torch."))


def _mesh_axes(parameter: torch.Tensor) -> list[tuple[str, int, Any]]:
    if not isinstance(parameter, DTensor):
        return []
    mesh = parameter.device_mesh
    return list(zip(mesh.mesh_dim_names or ("fsdp",) * mesh.ndim, mesh.shape, parameter.placements, strict=True))


def _layout(model: ModelView) -> dict[str, Any]:
    """The size of each axis, read from how the parameters are really placed."""
    sizes = {"replicate": 1, "shard": 1, "tp": 1, "ep": 1}
    placements: Counter[str] = Counter()
    mesh = {}
    for parameter in model.parameters.values():
        axes = _mesh_axes(parameter)
        placements[", ".join(f"{name}={placement}" for name, _, placement in axes) or "whole"] += 1
        for name, size, placement in axes:
            mesh[name] = size
            if not placement.is_replicate():
                axis = name if name in ("tp", "ep") else "shard"
                sizes[axis] = max(sizes[axis], size)
            elif name == "dp_replicate":
                sizes["replicate"] = size
    for module in model.root.modules():
        if isinstance(module, DistributedDataParallel):
            sizes["replicate"] = module.process_group.size()
    fsdp_modules = sum(isinstance(module, FSDPModule) for module in model.root.modules())
    return {
        **sizes,
        "mesh": mesh,
        "placements": dict(placements),
        "fsdp_version": 2 if fsdp_modules else None,
        "fsdp_modules": fsdp_modules,
    }


def _describe(model: ModelView) -> dict[str, Any]:
    parameters = list(model.parameters.values())
    configs = (getattr(module, "config", None) for module in model.module_names)
    return {
        "world_size": dist.get_world_size() if dist.is_initialized() else 1,
        "backend": str(dist.get_backend()) if dist.is_initialized() else None,
        "device": parameters[0].device.type,
        **_layout(model),
        "parameters": sum(parameter.numel() for parameter in parameters),
        "parameter_dtypes": sorted({dtype_name(parameter.dtype) for parameter in parameters}),
        "attention": next(filter(None, (getattr(config, "_attn_implementation", None) for config in configs)), None),
    }


def _peak_memory() -> int:
    """Bytes: of tensors on a GPU, of the whole process on a CPU."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Facts:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter(steps=0, ring_attention_calls=0, recomputed_modules=0, clipped_steps=0)
        self.seen: dict[str, set[Any]] = {
            key: set() for key in ("cp", "cp_comm", "compute_dtypes", "micro_batch", "grad_accum", "optimizers")
        }
        self._model: dict[str, Any] = {}
        self._step_seconds: list[float] = []
        self._step_began = 0.0

    def model(self, model: ModelView) -> None:
        self._model = _describe(model)
        self._step_began = time.perf_counter()

    def ring(self, size: int, method: str) -> None:
        self.counts["ring_attention_calls"] += 1
        self.seen["cp"].add(size)
        self.seen["cp_comm"].add(method)

    def output(self, module: torch.nn.Module, output: Any) -> None:
        is_matmul = isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"
        if is_matmul and isinstance(output, torch.Tensor):
            self.seen["compute_dtypes"].add(dtype_name(output.dtype))

    def step(self, *, micro_batches: int, clipped: bool) -> None:
        self.counts.update(steps=1, clipped_steps=clipped)
        self.seen["grad_accum"].add(micro_batches)
        began, self._step_began = self._step_began, time.perf_counter()
        self._step_seconds.append(self._step_began - began)

    def summary(self) -> dict[str, Any]:
        versions = {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}
        return {
            **self._model,
            **self.counts,
            **{key: sorted(values) for key, values in self.seen.items()},
            "versions": {"python": platform.python_version(), **versions},
            "step_seconds": statistics.median(self._step_seconds[1:] or self._step_seconds or [0.0]),
            "peak_memory_bytes": _peak_memory(),
        }
