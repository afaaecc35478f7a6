"""The places at which a run's batches can be read and replaced.

A DataLoader or a function of the script is the better source, since all that the script does with a batch is then
still compared. Where there is none, or random numbers are drawn after it, the source is the model itself: its
inputs, and the data that its output meets.
"""

from collections.abc import Callable
from typing import Any

import torch

from orchestrator.worker.controls.replay.functions import OwnFunctions
from orchestrator.worker.controls.replay.operands import Operands
from orchestrator.worker.controls.replay.rows import Rows, rows_in
from orchestrator.worker.controls.replay.shares import Share
from orchestrator.worker.observer import Observer
from orchestrator.worker.randomness import Draws

LOADER = "the DataLoader of "


class Sources(Observer):
    """The part that the run which saves batches and the run which is given them have in common."""

    def __init__(self, share: Share, running_module: Callable[[], str | None], draws: Draws) -> None:
        def in_model() -> bool:
            return running_module() is not None

        self.share, self.draws = share, draws
        self.functions = OwnFunctions(share.spec.script, in_model, self._from_function)
        self.operands = Operands(in_model, self.operand)

    def fetched(self, source: str, rows: Rows, *, begins_pass: bool) -> None:
        raise NotImplementedError

    def operand(self, name: str, tensor: torch.Tensor) -> None:
        raise NotImplementedError

    def from_loader(self, line: str, batch: Any, first: bool) -> None:
        if rows := rows_in(batch):
            self.fetched(f"{LOADER}`{line}`", rows, begins_pass=first)

    def _from_function(self, name: str, rows: Rows) -> None:
        self.fetched(name, rows, begins_pass=False)

    def backward_begins(self, roots: list[torch.Tensor]) -> None:
        self.operands.pause()

    def before_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.operands.end()
