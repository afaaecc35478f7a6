"""The cores, memory and GPUs that a local launch may use."""

import contextlib
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil

from orchestrator.config.schema import LauncherConfig


@dataclass(frozen=True)
class Gpu:
    id: str  # as CUDA_VISIBLE_DEVICES takes it
    description: str
    memory: int = 0  # where the driver tells


@dataclass(frozen=True)
class Machine:
    cores: int
    memory: int
    gpus: tuple[Gpu, ...]


def _gpu(name: str, description: str) -> Gpu:
    """A MIG slice has less than its card's memory."""
    size = None if name.startswith("MIG-") else re.search(r"(\d+) MiB$", description)
    return Gpu(name, description, int(size[1]) * 2**20 if size else 0)


def _gpus() -> tuple[Gpu, ...]:
    query = ["nvidia-smi", "--query-gpu=index,uuid,name,driver_version,memory.total", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ()
    rows = [line.split(", ", 2) for line in listing.splitlines() if line.count(", ") >= 2]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return tuple(_gpu(index, description) for index, _, description in rows)
    found = []
    for name in filter(None, map(str.strip, visible.split(","))):
        matches = [row[2] for row in rows if name == row[0] or row[1].startswith(name) or name.startswith("MIG-")]
        if not matches:
            break  # as CUDA does, at the first name that it does not know
        found.append(_gpu(name, matches[0]))
    return tuple(found)


def _memory() -> int:
    limits = [psutil.virtual_memory().total]
    for container_limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(container_limit).read_text()))
    return min(limits)


def this_machine(launcher: LauncherConfig) -> Machine:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    memory = int(launcher.memory_gb * 2**30) if launcher.memory_gb else _memory()
    return Machine(launcher.cores or cores, memory, _gpus())
