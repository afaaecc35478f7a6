"""Knows which pass of which stage is under way, and keeps count of what the schedules really ran."""

import contextlib
from collections.abc import Iterator

from orchestrator.record.observed import PipelineFacts
from orchestrator.worker.model_view import ModelView
from orchestrator.worker.patches.pipelining import Schedule
from orchestrator.worker.pipeline.board import Board, StagePass
from orchestrator.worker.pipeline.naming import summary

_PASSES_KEPT = 64


class Follower:
    def __init__(self) -> None:
        self.facts: PipelineFacts | None = None
        self.schedule: Schedule | None = None  # while one is training
        self.forward: StagePass | None = None
        self.calls = 0
        self._passes: list[tuple[str, int, int]] = []  # each with its direction, stage and micro-batch

    @contextlib.contextmanager
    def in_schedule(self, schedule: Schedule) -> Iterator[Board]:
        self.calls += 1
        self.schedule, self._board, self._passes = schedule, Board(schedule, self.calls), []
        try:
            yield self._board
        finally:
            self.schedule = None

    @contextlib.contextmanager
    def in_forward(self, stage: int, micro_batch: int) -> Iterator[None]:
        if self.schedule:
            self._passes.append(("F", stage, micro_batch))
            self.forward = StagePass(stage, micro_batch, stage == self.schedule.stages - 1, self._board)
        try:
            yield
        finally:
            self.forward = None

    def backward(self, stage: int, micro_batch: int) -> None:
        self._passes.append(("B", stage, micro_batch))

    def counts_micro_batches(self, stage: int) -> bool:
        """A micro-batch passes through each of a rank's stages, and is counted in the first of them."""
        return self.schedule is not None and stage == min(self.schedule.modules)

    def _order(self, own: int) -> str:
        passes = [f"{direction}{micro_batch}" for direction, stage, micro_batch in self._passes if stage == own]
        return " ".join(passes[:_PASSES_KEPT]) + (" ..." if passes[_PASSES_KEPT:] else "")

    def record(self, schedule: Schedule, model: ModelView) -> PipelineFacts:
        """The facts, with the call that has just ended."""
        own = list(schedule.modules)
        if self.facts is None:
            self.facts = PipelineFacts(
                ranks=len(schedule.ranks),
                stages=schedule.stages,
                own_stages=own,
                peers=schedule.ranks,
                holds=[summary([name for name, held in model.stages.items() if stage in held]) for stage in own],
                passes=[self._order(stage) for stage in own],
            )
        count = sum(direction == "F" and stage == own[0] for direction, stage, _ in self._passes)
        self.facts.schedules = sorted({*self.facts.schedules, schedule.name})
        self.facts.micro_batches = sorted({*self.facts.micro_batches, count})
        return self.facts
