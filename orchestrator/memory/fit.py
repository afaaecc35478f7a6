"""Refuses a pair that clearly cannot fit, and finds the largest one on the same mesh that does."""

import bisect
import dataclasses
from collections.abc import Callable

from orchestrator.config.schema import Estimating
from orchestrator.memory.footprint import host_memory, least_memory, shape_of
from orchestrator.plan.machine import Machine
from orchestrator.plan.spec import RunSpec

_ERROR = 1.1  # the estimate may be this much too high
_GIB = 2**30


def _chain(spec: RunSpec) -> list[RunSpec]:
    return [*(_chain(spec.previous) if spec.previous else ()), spec]


def _device_memory(spec: RunSpec, settings: Estimating, machine: Machine | None) -> float | None:
    if settings.device_gb:
        return settings.device_gb * _GIB
    if machine and spec.device == "cuda":
        return min((gpu.memory for gpu in machine.gpus if gpu.memory), default=None)
    return None


def _excess(spec: RunSpec, settings: Estimating, machine: Machine | None, slack: float) -> str | None:
    if (needed := least_memory(spec)) is None:
        return None
    device = _device_memory(spec, settings, machine)
    if device and needed > slack * device:
        return f"needs about {needed / _GIB:.3g} GiB on each device, which has {device / _GIB:.3g}"
    if machine and (needed := host_memory(spec)) > slack * machine.memory:
        return f"needs about {needed / _GIB:.1f} GiB of main memory, and this machine has {machine.memory / _GIB:.1f}"
    return None


def _smaller(spec: RunSpec, layers: int, length: int) -> RunSpec:
    return dataclasses.replace(
        spec,
        model=dataclasses.replace(spec.model, config=spec.model.config | {"num_hidden_layers": layers}),
        side=dataclasses.replace(spec.side, train=dataclasses.replace(spec.side.train, seq_len=length)),
    )


def _largest(options: range, fits: Callable[[int], bool]) -> int | None:
    count = bisect.bisect_left(options, True, key=lambda option: not fits(option))
    return options[count - 1] if count else None


def _advice(specs: list[RunSpec], settings: Estimating, machine: Machine | None) -> str:
    def fits(layers: int, length: int) -> bool:
        return not any(_excess(_smaller(spec, layers, length), settings, machine, 1 / _ERROR) for spec in specs)

    layers = max(shape_of(spec).layers for spec in specs if least_memory(spec) is not None)
    length = max(spec.side.train.seq_len for spec in specs)
    unit = 4 * max(spec.side.parallelism.cp for spec in specs)
    lengths = range(unit, length + 1, unit)
    options = []
    if most := _largest(range(1, layers), lambda count: fits(count, length)):
        options.append(f"model.overrides.num_hidden_layers={most}")
    if longest := _largest(lengths, lambda tokens: fits(layers, tokens)):
        options.append(f"train.seq_len={longest}")
    if not options and (longest := _largest(lengths, lambda tokens: fits(1, tokens))):
        options.append(f"model.overrides.num_hidden_layers=1 train.seq_len={longest}")
    if not options:
        return "Not even one layer fits on this mesh."
    return f"The largest pair on this mesh that fits has {', or '.join(options)}."


def misfit(baseline: RunSpec, candidate: RunSpec, settings: Estimating, machine: Machine | None) -> str | None:
    """Why the pair cannot fit; None if it may. Where the machine is not known, only `estimate.device_gb` limits it."""
    if not settings.refuse:
        return None
    for side, spec in (("baseline", baseline), ("candidate", candidate)):
        for segment in _chain(spec):
            if excess := _excess(segment, settings, machine, _ERROR):
                advice = _advice([*_chain(baseline), *_chain(candidate)], settings, machine)
                return f"The {side} {excess}. {advice} To run it all the same: estimate.refuse=false."
    return None
