"""The notes that the stages of one pipeline leave for each other.

They go through the key-value store at which the ranks met. No collective is added, so the run keeps every bit.
"""

import json
from dataclasses import dataclass
from typing import Any

from orchestrator.worker.patches import find
from orchestrator.worker.patches.pipelining import Schedule


class Board:
    """Serves one call of a schedule's `step`."""

    def __init__(self, schedule: Schedule, call: int) -> None:
        self._store = find("torch.distributed.distributed_c10d", "_get_default_store")()
        self._prefix, self._stages = f"twinrun/{min(schedule.ranks)}/{call}", schedule.stages

    def post(self, topic: str, note: bytes) -> None:
        self._store.set(f"{self._prefix}/{topic}", note)
        self._store.wait([f"{self._prefix}/{topic}"])  # `set` returns before the store has it

    def read(self, topic: str, *, remove: bool) -> bytes | None:
        """The note, if it has been posted."""
        key = f"{self._prefix}/{topic}"
        if not self._store.check([key]):
            return None
        note: bytes = self._store.get(key)
        if remove:
            self._store.delete_key(key)
        return note

    def gather(self, topic: str, own: dict[int, Any]) -> list[Any]:
        """Posts a note for each of this rank's stages, and waits for those of all stages."""
        for stage, note in own.items():
            self.post(f"{topic}/{stage}", json.dumps(note).encode())
        return [json.loads(self._store.get(f"{self._prefix}/{topic}/{stage}")) for stage in range(self._stages)]


@dataclass(frozen=True)
class StagePass:
    """The forward pass of one micro-batch through one stage."""

    stage: int
    micro_batch: int
    is_last: bool
    board: Board

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    def hand_on(self, note: bytes) -> None:
        """Leaves a note for this micro-batch's passes through the later stages."""
        if not self.is_last:
            self.board.post(f"micro_batch/{self.micro_batch}", note)

    def handed_on(self) -> bytes | None:
        return self.board.read(f"micro_batch/{self.micro_batch}", remove=self.is_last)
