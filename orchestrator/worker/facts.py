"""What a rank was seen to do. Nothing here reads what it was asked to do."""

import contextlib
import platform
import re
import resource
import statistics
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from orchestrator.worker.adapters import fsdp_state
from orchestrator.worker.adapters.float8_layers import describe_float8
from orchestrator.worker.buffers import buffer_sketches
from orchestrator.worker.model_view import ModelView, class_name, dtype_name
from orchestrator.worker.patches import compiled_graphs
from orchestrator.worker.randomness import Draws

_LIBRARIES = ("torch", "transformers", "accelerate", "torchao", "peft")
_SETTINGS = ("weight_decay", "betas", "eps", "momentum")
_MATMULS = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
_BATCH_NORMS = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d)


def _mesh_axes(parameter: torch.Tensor) -> list[tuple[str, int, Any]]:
    if not isinstance(parameter, DTensor):
        return []
    mesh = parameter.device_mesh
    return list(zip(mesh.mesh_dim_names or ("fsdp",) * mesh.ndim, mesh.shape, parameter.placements, strict=True))


def _layout(model: ModelView) -> dict[str, Any]:
    """The size of each axis, read from how the parameters are really placed."""
    sizes = {"replicate": 1, "shard": 1, "tp": 1, "ep": 1}
    placements: Counter[str] = Counter()
    mesh, tp_modules = {}, set()
    for parameter_name, parameter in model.parameters.items():
        axes = _mesh_axes(parameter.holder)
        placements[", ".join(f"{name}={placement}" for name, _, placement in axes) or "whole"] += 1
        for name, size, placement in axes:
            mesh[name] = size
            if not placement.is_replicate():
                axis = name if name in ("tp", "ep") else "shard"
                sizes[axis] = max(sizes[axis], size)
                tp_modules |= {parameter_name.rpartition(".")[0]} if axis == "tp" else set()
            elif name == "dp_replicate":
                sizes["replicate"] = size
    for module in model.root.modules():
        if isinstance(module, DistributedDataParallel):
            sizes["replicate"] = module.process_group.size()
    found = {"mesh": mesh, "placements": dict(placements), "tp_modules": sorted(tp_modules)}
    return sizes | found | fsdp_state.describe_fsdp(model.root)


def _local_bytes(model: ModelView) -> int:
    holders = {parameter.holder for parameter in model.parameters.values() if parameter.holder.requires_grad}
    return sum(
        (holder.to_local() if isinstance(holder, DTensor) else holder).numel() * holder.element_size()
        for holder in holders
    )


def _describe(model: ModelView) -> dict[str, Any]:
    parameters = list(model.parameters.values())
    configs = (getattr(module, "config", None) for module in model.module_names)
    return {
        "world_size": dist.get_world_size() if dist.is_initialized() else 1,
        "backend": str(dist.get_backend()) if dist.is_initialized() else None,
        **_layout(model),
        "parameters": sum(parameter.shape.numel() for parameter in parameters),
        "gradient_bytes": _local_bytes(model),
        "parameter_dtypes": sorted({dtype_name(parameter.dtype) for parameter in parameters}),
        "attention": next(filter(None, (getattr(config, "_attn_implementation", None) for config in configs)), None),
        "fp8": describe_float8(model.module_names),
    }


def _hardware() -> str:
    if torch.cuda.is_initialized():
        return torch.cuda.get_device_name()
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return f"{found[1]} ({torch.backends.cpu.get_cpu_capability()})"
    return platform.machine()


def _plain(setting: Any) -> str:
    numbers = setting if isinstance(setting, tuple | list) else [setting]
    return "/".join("none" if number is None else f"{float(number):g}" for number in numbers)


def _peak_memory() -> int:
    """Bytes: of tensors on a GPU, of the whole process on a CPU."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


_COUNTS = (
    "steps",
    "ring_attention_calls",
    "recomputed_modules",
    "clipped_steps",
    "optimizer_steps_in_backward",
    "steps_of_no_model",
)
_SETS = (
    *("cp", "cp_comm", "compute_dtypes", "micro_batch", "grad_accum", "synced_micro_batches"),
    *("optimizers", "clipped_by", "recomputed_classes", "backward_passes"),
)


class Facts:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter(dict.fromkeys(_COUNTS, 0))
        self.seen: dict[str, set[Any]] = {key: set() for key in _SETS}
        self.draws = Draws()
        self.loss_digest = 0
        self._settings: set[str] = set()
        self._buffers: dict[str, list[float]] = {}
        self._first_buffers: dict[str, list[float]] = {}
        self.skipped_before: list[int] = []  # the steps before which a gradient scaler skipped one
        self._model: dict[str, Any] = {"compiled_from_step": None, "batch_norm": None}
        self._step_seconds: list[float] = []
        self._step_began = 0.0

    def model(self, model: ModelView) -> None:
        self._model |= _describe(model)
        self._step_began = time.perf_counter()

    def before_training(self, model: ModelView) -> None:
        self._first_buffers = buffer_sketches(model)

    def after_step(self, model: ModelView, optimizer: torch.optim.Optimizer) -> None:
        self._buffers = buffer_sketches(model)
        if not self.counts["steps"]:
            groups = [group for group in optimizer.param_groups if group["params"]]
            self._settings |= {f"{key}={_plain(group[key])}" for group in groups for key in _SETTINGS if key in group}

    def computed_on(self, device: torch.device) -> None:
        """Where the model's output is. Offloaded parameters are elsewhere."""
        if "device" not in self._model:
            self._model |= {
                "device": device.type,
                "group_timeouts": fsdp_state.group_timeouts(torch.device(device.type)),
            }

    def ring(self, size: int, method: str) -> None:
        self.counts["ring_attention_calls"] += 1
        self.seen["cp"].add(size)
        self.seen["cp_comm"].add(method)

    def output(self, module: torch.nn.Module, name: str, output: Any) -> None:
        if isinstance(module, _BATCH_NORMS) and module.training:
            self._model["batch_norm"] = self._model["batch_norm"] or name
        is_matmul = isinstance(module, _MATMULS) or type(module).__name__ == "Conv1D"
        if is_matmul and isinstance(output, torch.Tensor):
            self.seen["compute_dtypes"].add(dtype_name(output.dtype))

    def recomputed(self, module: torch.nn.Module, *, outermost: bool) -> None:
        self.counts["recomputed_modules"] += 1
        if outermost:
            self.seen["recomputed_classes"].add(class_name(module))

    def step(self, number: int, *, micro_batches: int, synced: int, clipped: bool) -> None:
        self.counts.update(steps=1, clipped_steps=clipped)
        self.seen["grad_accum"].add(micro_batches)
        self.seen["synced_micro_batches"].add(synced)
        if compiled_graphs.graphs_compiled() and not self._model["compiled_from_step"]:
            self._model["compiled_from_step"] = number
        began, self._step_began = self._step_began, time.perf_counter()
        self._step_seconds.append(self._step_began - began)

    def summary(self) -> dict[str, Any]:
        libraries = {name: sys.modules[name] for name in _LIBRARIES if hasattr(sys.modules.get(name), "__version__")}
        versions = {name: str(library.__version__) for name, library in libraries.items()}
        return {
            **self._model,
            **self.counts,
            **{key: sorted(values) for key, values in self.seen.items()},
            "compiled_graphs": compiled_graphs.graphs_compiled(),
            "inductor": compiled_graphs.inductor_ran(),
            "versions": {"python": platform.python_version(), **versions},
            "hardware": _hardware(),
            "paths": {"python": sys.executable, **{name: library.__path__[0] for name, library in libraries.items()}},
            **self.draws.summary(),
            "loss_digest": self.loss_digest,
            "optimizer_settings": sorted(self._settings),
            "changed_buffers": {
                name: found for name, found in self._buffers.items() if found != self._first_buffers.get(name)
            },
            "skipped_before": self.skipped_before,
            "step_seconds": statistics.median(self._step_seconds[1:] or self._step_seconds or [0.0]),
            "peak_memory_bytes": _peak_memory(),
        }
