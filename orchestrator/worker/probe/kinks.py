"""Which branches a network's ReLUs and max pools took, read from the gradients that pass through them."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from orchestrator.worker.kernel_facts import graph_nodes
from orchestrator.worker.observer import Observer
from orchestrator.worker.patches.module_calls import unrecorded
from orchestrator.worker.probe.sketch import mix
from orchestrator.worker.steps import StepTally

_KINKED = re.compile(r"(Relu|LeakyRelu|Hardtanh|MaxPool\dDWithIndices)Backward")


class Kinks(Observer):
    """A step's digest depends on no split of the batch's rows, and adds up over ranks."""

    def __init__(self, report: Callable[[list[int]], None]) -> None:
        self._report = report
        self._digests: list[int] = []
        self._found = False
        self._terms: list[torch.Tensor] = []

    def backward_begins(self, roots: list[torch.Tensor]) -> None:
        if self._found or not self._digests:  # a network that has none in its first step is spared the search
            for node in graph_nodes(roots):
                if kind := _KINKED.match(type(node).__name__):
                    self._found = True
                    node.register_hook(functools.partial(self._passed, kind[1] == "LeakyRelu"))

    def _passed(self, leaky: bool, onward: tuple[Any, ...], arriving: tuple[Any, ...]) -> None:
        if onward[0] is None or isinstance(onward[0], DTensor) or not onward[0].ndim:
            return
        with unrecorded():
            taken = (onward[0] == arriving[0]) if leaky else (onward[0] != 0)
            # An image's place is its pixel, since a pool's choice may move within a column.
            counts = taken.flatten(-2 if taken.ndim > 3 else -1)
            counts = counts.reshape(-1, counts.shape[-1]).sum(0)
            self._terms.append((counts * (mix(torch.arange(len(counts), device=taken.device)) >> 44)).sum())

    def step_skipped(self, number: int) -> None:
        self._terms = []

    def step_ended(self, step: StepTally, *, last: bool) -> None:
        self._digests.append(sum(int(term) for term in self._terms))
        self._terms = []

    def training_ended(self) -> None:
        if self._found:
            self._report(self._digests)
