"""The CPU bridge: what lets accelerate and torch run real FSDP, tp and cp over gloo."""

import torch

from orchestrator.worker.cpu_bridge import accelerate_on_cpu, deepspeed_on_cpu, fsdp_on_cpu, ring_attention_on_cpu


def install_bridge(device: str) -> bool:
    """Returns whether the bridge is now active. It never is where a GPU can be seen."""
    if device != "cpu" or torch.cuda.is_available():
        return False
    ring_attention_on_cpu.install()
    fsdp_on_cpu.install()
    accelerate_on_cpu.install()
    deepspeed_on_cpu.install()
    return True
