"""Notes the steps at which the training DataLoader began a pass over its data."""

from dataclasses import dataclass, field
from typing import Any

import torch

from orchestrator.record.observed import DataFacts
from orchestrator.worker.observer import Observer
from orchestrator.worker.steps import StepTally


@dataclass
class _Loader:
    steps: set[int] = field(default_factory=set)  # for which it gave a batch
    passes: list[int] = field(default_factory=list)


class LoaderPasses(Observer):
    def __init__(self, facts: DataFacts, first_step: int) -> None:
        self._facts = facts
        self._loaders: dict[str, _Loader] = {}
        self._step = self._next_step = first_step  # the one under way, and the one that a batch is now read for

    def from_loader(self, line: str, batch: Any, first: bool) -> None:
        loader = self._loaders.setdefault(line, _Loader())
        loader.steps.add(self._next_step)
        if first:
            loader.passes.append(self._next_step)

    def after_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self._next_step = self._step + 1

    def step_ended(self, step: StepTally, *, last: bool) -> None:
        self._step = self._next_step = step.number + 1

    def training_ended(self) -> None:
        if self._loaders:
            self._facts.loader_passes = max(self._loaders.values(), key=lambda loader: len(loader.steps)).passes
