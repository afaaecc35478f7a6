"""Where a pair runs: on which kind of device, and over how many nodes."""

from typing import Literal

from orchestrator.config.schema import Point
from orchestrator.plan.cluster import asks_for_gpus, count_nodes
from orchestrator.plan.inputs.reader import Inputs
from orchestrator.plan.layout import segments
from orchestrator.plan.machine import Machine
from orchestrator.plan.spec import Device


class Refusal(Exception):
    def __init__(self, verdict: Literal["skipped", "error"], reason: str) -> None:
        self.verdict, self.reason = verdict, reason


def _on_cluster(point: Point) -> bool:
    return point.config.launcher.name == "slurm"


def _cluster_device(point: Point, sides: list[Inputs]) -> tuple[Device, str]:
    asked, gpus = point.config.device, asks_for_gpus(point.config.launcher)
    device: Device = ("cuda" if gpus else "cpu") if asked == "auto" else asked
    if device == "cuda" and not all(inputs.interpreter.has_cuda for inputs in sides):
        raise Refusal("error", "The jobs ask for GPUs, but torch was built without CUDA. Set device=cpu, or python.")
    why = f"the jobs ask for {'' if gpus else 'no '}GPUs (launcher.gpus_per_node)"
    return device, f"device: {device}, " + (f"since {why}" if asked == "auto" else "as asked")


def choose_device(point: Point, sides: list[Inputs], machine: Machine) -> tuple[Device, str]:
    if _on_cluster(point):
        return _cluster_device(point, sides)
    needed = max(side.parallelism.world_size for inputs in sides for side, _ in segments(inputs.side))
    gpus = len(machine.gpus)
    usable = gpus if gpus and all(inputs.interpreter.has_cuda for inputs in sides) else 0
    found = f"this machine has {gpus}" + (", and torch was built without CUDA" if usable < gpus else "")
    if point.config.device == "cuda" and usable < needed:
        raise Refusal("error", f"device=cuda needs {needed} GPUs and {found}. Use device=cpu, or a smaller layout.")
    if point.config.device != "auto":
        return point.config.device, f"device: {point.config.device}, as asked"
    device: Device = "cuda" if usable >= needed else "cpu"
    if not gpus:
        return device, "device: cpu, since this machine has no GPU"
    return device, f"device: {device} for both sides (GPUs: the larger side needs {needed}, {found})"


def nodes_for(point: Point, world_size: int) -> int:
    return count_nodes(world_size, point.config.launcher) if _on_cluster(point) else 1
