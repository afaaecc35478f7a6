"""Chooses between this machine's GPUs and its CPU."""

from typing import Literal

from orchestrator.plan.inputs.reader import Inputs
from orchestrator.plan.layout import segments
from orchestrator.plan.machine import Machine
from orchestrator.plan.placement import Refusal
from orchestrator.plan.spec import Device


def choose_device(asked: Device | Literal["auto"], sides: list[Inputs], machine: Machine) -> tuple[Device, str]:
    needed = max(side.parallelism.world_size for inputs in sides for side, _ in segments(inputs.side))
    gpus = len(machine.gpus)
    usable = gpus if gpus and all(inputs.interpreter.has_cuda for inputs in sides) else 0
    found = f"this machine has {gpus}" + (", and torch was built without CUDA" if usable < gpus else "")
    if asked == "cuda" and usable < needed:
        raise Refusal("error", f"device=cuda needs {needed} GPUs and {found}. Use device=cpu, or a smaller layout.")
    if asked != "auto":
        return asked, f"device: {asked}, as asked"
    device: Device = "cuda" if usable >= needed else "cpu"
    if not gpus:
        return device, "device: cpu, since this machine has no GPU"
    return device, f"device: {device} for both sides (GPUs: the larger side needs {needed}, {found})"
