"""The rank that a process trains as. One that the script started learns it only by joining a process group."""

import os
import sys
from pathlib import Path

from orchestrator.record import seats
from orchestrator.worker.descendants.lineage import Lineage


def _in_group() -> tuple[int, int] | None:
    """The rank and the world size, once this process has joined a group."""
    dist = sys.modules.get("torch.distributed")
    return (dist.get_rank(), dist.get_world_size()) if dist and dist.is_initialized() else None


class Seat:
    def __init__(self, lineage: Lineage) -> None:
        self._lineage = lineage
        self._taken_by: int | None = None  # a forked child inherits this object
        self._taken = 0

    @property
    def is_taken(self) -> bool:
        """Whether this very process has trained."""
        return self._taken_by == os.getpid()

    @property
    def rank(self) -> int:
        """The rank as far as it is known. It is final once the seat is taken."""
        if self.is_taken:
            return self._taken
        if not self._lineage.is_descendant:
            return self._lineage.rank
        group = _in_group()
        return group[0] if group else int(os.environ.get("RANK", 0))

    @property
    def world_size(self) -> int:
        group = _in_group()
        return max(self._lineage.world_size, group[1] if group else 1)

    def take(self) -> None:
        if self.is_taken:
            return
        try:
            seats.take_seat(Path(self._lineage.folder), self.rank, seats.Occupant(os.getpid(), self._lineage.rank))
        except FileExistsError:
            raise RuntimeError(
                f"two processes of this run trained as rank {self.rank}, and twinrun follows one training. "
                "A command that starts its own ranks needs {world_size} in recipe.command"
            ) from None
        self._taken, self._taken_by = self.rank, os.getpid()
