"""Puts the weights back every few steps, so that two runs cannot drift apart.

The data, the schedule and the optimizer's state go on as usual, so a late fault still happens. Each rank keeps a copy
of its own share of what is trained, in main memory, and nothing passes between runs.
"""

from collections.abc import Callable

import torch

from orchestrator.record.spec import Rewind
from orchestrator.worker.adapters import ADAPTERS
from orchestrator.worker.adapters.adapter import Parameter, Stretch
from orchestrator.worker.adapters.float8_layers import high_precision
from orchestrator.worker.adapters.placements import local_shard
from orchestrator.worker.model_view import ModelView, held_by
from orchestrator.worker.observer import Observer
from orchestrator.worker.patches.module_calls import unrecorded
from orchestrator.worker.steps import StepTally


def _own_elements(parameter: Parameter) -> torch.Tensor:
    """This rank's share. Writing to it does not upset a backward pass that is still to come, as a GAN's is."""
    weight = parameter.weight()
    if isinstance(weight, Stretch):
        return weight.values.data
    return high_precision(local_shard(weight)).data


class Rewinder(Observer):
    def __init__(self, rewind: Rewind, on_rewound: Callable[[], None]) -> None:
        self._rewind, self._on_rewound = rewind, on_rewound
        self._copies: dict[str, torch.Tensor] = {}

    def model_found(self, model: ModelView) -> None:
        self._model = model

    def before_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        with unrecorded():
            for name in self._model.names_of(held_by(optimizer)):
                parameter = self._model.parameters[name]
                if name not in self._copies and parameter.gradient() is not None:
                    self._copies[name] = _own_elements(parameter).to("cpu", copy=True)

    def step_ended(self, step: StepTally, *, last: bool) -> None:
        if step.number in self._rewind.anchors:
            self._copies = {}  # a side that resumes here knows no earlier weights
        elif step.number % self._rewind.every == 0 and not last:
            with unrecorded():
                for adapter in ADAPTERS:
                    adapter.drop_gathered_weights(self._model.root)
                for name, copy in self._copies.items():
                    _own_elements(self._model.parameters[name]).copy_(copy)
                for adapter in ADAPTERS:
                    adapter.weights_written(self._model.root)
            self._on_rewound()
