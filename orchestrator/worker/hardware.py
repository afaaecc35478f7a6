"""The device that a rank computes on. A script need not have made it the current one."""

import contextlib
import platform
import re
import resource
import sys
from pathlib import Path

import torch


def gpu_in_use(device: torch.device | None) -> torch.device | None:
    """The model's GPU; or the current one, if CUDA has been started and the model was not seen on one."""
    if device is not None and device.type == "cuda":
        return device
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None


def hardware_name(device: torch.device | None) -> str:
    if gpu := gpu_in_use(device):
        return torch.cuda.get_device_name(gpu)
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return f"{found[1]} ({torch.backends.cpu.get_cpu_capability()})"
    return platform.machine()


def peak_memory(device: torch.device | None) -> int:
    """The peak in bytes: of tensors on a GPU, of the whole process on a CPU."""
    if gpu := gpu_in_use(device):
        return torch.cuda.max_memory_allocated(gpu)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
