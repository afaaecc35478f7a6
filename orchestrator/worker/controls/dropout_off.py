"""Turns a script's dropout off, and notes the rates that it asked for, so that the two sides' can be compared."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from orchestrator.record.observed import DropoutFacts
from orchestrator.worker.model_view import ModelView
from orchestrator.worker.observer import Observer
from orchestrator.worker.patches import dropout_calls, module_calls
from orchestrator.worker.patches.ring_attention import SequenceShard
from orchestrator.worker.steps import StepTally

# Modules that drop whole paths or layers draw for themselves, at a rate that they keep under one of these names.
_OWN_DRAWS = re.compile(r"drop_prob|drop_path(_rate|_prob)?|layerdrop|layer_drop|(router_)?jitter_noise")
_RATE = re.compile(r".*drop.*|p")


def _is_rate(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1


def _draws_for_itself(module: torch.nn.Module, attribute: str) -> bool:
    return bool(_OWN_DRAWS.fullmatch(attribute)) or (type(module).__name__, attribute) == ("StochasticDepth", "p")


def _rates_of(module: torch.nn.Module) -> Iterator[tuple[str, float]]:
    for attribute, value in list(vars(module).items()):
        if _is_rate(value) and (_RATE.fullmatch(attribute) or _draws_for_itself(module, attribute)):
            yield attribute, float(value)


class DropoutOff(Observer):
    def __init__(self, facts: DropoutFacts, running_module: Callable[[], str | None]) -> None:
        self._facts, self._running_module = facts, running_module
        self._in_micro_batch: Counter[tuple[str, float]] = Counter()
        self._in_step: Counter[tuple[str, float]] = Counter()
        self._own_draws: dict[torch.nn.Module, list[float]] = {}
        dropout_calls.turn_off(self._asked_for)

    def _asked_for(self, rate: float) -> None:
        if not module_calls.in_backward() and (module := self._running_module()) is not None:
            self._in_micro_batch[module, rate] += 1

    def model_found(self, model: ModelView) -> None:
        self._in_micro_batch, self._in_step = Counter(), Counter()

    def tensors_added(self, model: ModelView, names: list[str]) -> None:
        for module, name in model.module_names.items():
            for attribute, rate in _rates_of(module):
                self._facts.settings.setdefault(f"{name}.{attribute}".lstrip("."), rate)
                if rate and _draws_for_itself(module, attribute):
                    self._own_draws.setdefault(module, []).append(rate)
                    setattr(module, attribute, 0.0)

    def module_output(self, module: torch.nn.Module, name: str, output: Any, *, recomputed: bool) -> Any:
        if module.training and not recomputed:
            self._in_micro_batch.update((name, rate) for rate in self._own_draws.get(module, ()))
        return output

    def _end_micro_batch(self) -> None:
        """A step keeps the most calls that any micro-batch made, which is the same however the rows were split."""
        self._in_step |= self._in_micro_batch
        self._in_micro_batch = Counter()

    def micro_batch_begins(self, inputs: dict[str, torch.Tensor], sequence: SequenceShard | None) -> None:
        self._end_micro_batch()

    def step_ended(self, step: StepTally, *, last: bool) -> None:
        self._end_micro_batch()
        calls: dict[str, list[float]] = {}
        for module, rate in self._in_step.elements():
            calls.setdefault(module, []).append(rate)
        if calls != self._facts.at_step(step.number):
            self._facts.calls[str(step.number)] = calls
        self._in_step = Counter()
