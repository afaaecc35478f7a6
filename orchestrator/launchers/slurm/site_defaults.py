"""A cluster's own limits and defaults, as far as they decide what a job asks for."""

import math
import os
import re
from dataclasses import dataclass

from orchestrator.config.schema import LauncherConfig
from orchestrator.launchers.slurm.resources import sbatch_options
from orchestrator.launchers.slurm.scheduler_calls import Slurm

_ARRAY_LIMIT = 1000  # SLURM's own default


@dataclass(frozen=True)
class Site:
    """The defaults are for a cluster that cannot be asked."""

    array_limit: int = _ARRAY_LIMIT
    memory: float = 0.0  # MiB that a job gets without asking, for each `memory_per`
    memory_per: str = "Node"  # or CPU
    memory_per_gpu: int = 0

    def default_memory(self, cpus: int, gpus: int) -> float:
        """The MiB on each node of a job that asks for none."""
        if gpus and self.memory_per_gpu:
            return gpus * self.memory_per_gpu
        return self.memory * cpus if self.memory_per == "CPU" else self.memory


def _partition(launcher: LauncherConfig, slurm: Slurm) -> str:
    """What scontrol says of the partition that jobs go to, or of the first of several."""
    name = sbatch_options(launcher.sbatch).get("partition", launcher.partition) or os.environ.get("SBATCH_PARTITION")
    if name:
        return slurm.show("partition", str(name).partition(",")[0])
    return next((text for text in slurm.show("partition").split("\n\n") if "Default=YES" in text), "")


def find_site(launcher: LauncherConfig, slurm: Slurm) -> Site:
    if not (config := slurm.show("config")):
        return Site()
    limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)
    defaults = _partition(launcher, slurm) + config  # the partition's come first
    memory = re.search(r"DefMemPer(CPU|Node)\s*= ?([1-9]\d*)", defaults)
    per_gpu = re.search(r"DefMemPerGPU=(\d+)", defaults)
    return Site(
        array_limit=max(1, min(map(int, limits), default=_ARRAY_LIMIT)),
        memory=int(memory[2]) if memory else math.inf,  # with no default, a job may use all of its nodes' memory
        memory_per=memory[1] if memory else "Node",
        memory_per_gpu=int(per_gpu[1]) if per_gpu else 0,
    )
