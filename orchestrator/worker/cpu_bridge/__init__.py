"""The CPU bridge: what lets real FSDP, tp and cp run over gloo, and a script that was written for CUDA."""

import os

import torch

from orchestrator.worker.cpu_bridge import (
    accelerate_on_cpu,
    autocast,
    cuda_module,
    deepspeed_on_cpu,
    devices,
    fsdp_on_cpu,
    kernel_packages,
    lightning_on_cpu,
    nccl,
    ring_attention_on_cpu,
    sync_batch_norm,
)


def stand_in_for_cuda(world_size: int) -> None:
    """The part of the bridge that only users' scripts need."""
    ranks_on_node = max(1, world_size // int(os.environ.get("GROUP_WORLD_SIZE", 1)))
    devices.install()
    cuda_module.install(ranks_on_node)
    autocast.install()
    nccl.install()
    sync_batch_norm.install()
    lightning_on_cpu.install(ranks_on_node)
    kernel_packages.install()


def install_bridge(device: str) -> bool:
    """Returns whether the bridge is now active. It never is where a GPU can be seen."""
    if device != "cpu" or torch.cuda.is_available():
        return False
    ring_attention_on_cpu.install()
    fsdp_on_cpu.install()
    accelerate_on_cpu.install()
    deepspeed_on_cpu.install()
    return True
