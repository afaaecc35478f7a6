"""A weight that is tied across stages is one tensor on one side, and two on a pipeline that names each copy itself."""

import dataclasses

import torch

from orchestrator.record.trace import ModelTensors, Step

_QUANTITIES = ("weights", "gradient", "clipping", "update")
_SAME_GRADIENT = 1e-2  # each copy may be rounded by itself


def stage_copies(model: ModelTensors, other: ModelTensors) -> dict[str, str]:
    """The tensors that the other side has tied, and that lie on different stages of this one, each with its source."""
    return {
        alias: name
        for alias, name in other.aliases.items()
        if alias in model.stages and name in model.stages and model.stages[alias] != model.stages[name]
    }


class StageTies:
    """Reads one side's record with each such copy as a replica of its source."""

    def __init__(self, model: ModelTensors, other: ModelTensors) -> None:
        self._copies, self._own = stage_copies(model, other), model
        names = list(model.parameters)
        self._rows = {name: row for row, name in enumerate(names)}
        self._kept = torch.tensor([row for row, name in enumerate(names) if name not in self._copies]).long()

    @property
    def model(self) -> ModelTensors:
        own, stages = self._own, dict(self._own.stages)
        for alias, name in self._copies.items():
            stages[name] = sorted({*stages[name], *stages.pop(alias)})
        parameters = {name: found for name, found in own.parameters.items() if name not in self._copies}
        return dataclasses.replace(own, parameters=parameters, aliases=own.aliases | self._copies, stages=stages)

    def _compare_copies(self, tensors: dict[str, torch.Tensor], quantity: str) -> None:
        sketch = tensors[f"{quantity}.sketch"].double()
        spread, ranks = (tensors[f"{quantity}.{field}"].clone() for field in ("spread", "spread_ranks"))
        for alias, name in self._copies.items():
            copy, source = self._rows[alias], self._rows[name]
            if not spread[copy] <= spread[source]:
                spread[source], ranks[source] = spread[copy], ranks[copy]
            apart = (sketch[copy] - sketch[source]).norm()
            if not apart < spread[source]:
                holders = [self._own.stage_ranks[self._own.stages[one][0]] for one in (name, alias)]
                spread[source], ranks[source] = apart, torch.tensor(holders)
        tensors[f"{quantity}.spread"], tensors[f"{quantity}.spread_ranks"] = spread, ranks

    def tied(self, step: Step) -> Step:
        if not self._copies:
            return step
        tensors = dict(step.tensors)
        for quantity in _QUANTITIES:
            if f"{quantity}.sketch" in tensors:
                self._compare_copies(tensors, quantity)
        by_tensor = (name for name in tensors if name == "lr" or name.partition(".")[0] in _QUANTITIES)
        return Step(tensors | {name: tensors[name][self._kept] for name in by_tensor}, step.notes)


def squares_without_copies(step: Step, model: ModelTensors) -> torch.Tensor:
    """The clipped gradients' squares, less those on the last stage that repeat one on the first, as a tie's does."""
    squares, sketch = step["clipping.squares"].clone(), step["clipping.sketch"].double()
    squares[[name in step.summed for name in model.parameters]] = 0  # they are not known
    if len(model.stage_ranks) < 2:
        return squares
    first, last = (
        [row for row, name in enumerate(model.parameters) if model.stages.get(name) == [stage]]
        for stage in (0, len(model.stage_ranks) - 1)
    )
    for row in last:
        if ((sketch[first] - sketch[row]).norm(dim=1) <= _SAME_GRADIENT * sketch[row].norm()).any():
            squares[row] = 0
    return squares
